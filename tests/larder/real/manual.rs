//! Checks the links in the project's Markdown files. This needs no other program.

use std::path::Path;

use super::*;

#[test]
fn every_relative_link_leads_to_a_file_and_every_anchor_to_a_heading() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages(&project("")) {
        for link in links(&page).iter().filter(|link| !link.contains("://")) {
            let (path, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            if !target.exists() || !(anchor.is_empty() || has_heading(&target, anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 100, "only {checked} links were found");
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_links_to_every_page_of_the_manual() {
    let index = project("docs/README.md");
    let listed: Vec<_> = links(&index).iter().map(|link| index.with_file_name(link)).collect();
    for page in pages(&project("docs")) {
        assert!(page == index || listed.contains(&page), "{}", page.display());
    }
}

/// The Markdown files below `dir`, except those in build output and in hidden directories.
fn pages(dir: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".md") {
            found.push(entry.path());
        } else if entry.file_type().unwrap().is_dir() && name != "target" && !name.starts_with('.')
        {
            found.extend(pages(&entry.path()));
        }
    }
    found
}

fn text_outside_code_blocks(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn links(page: &Path) -> Vec<String> {
    let text = text_outside_code_blocks(page);
    text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap().to_owned()).collect()
}

/// Whether a heading has this anchor, by GitHub's rule for making anchors.
fn has_heading(page: &Path, anchor: &str) -> bool {
    text_outside_code_blocks(page).lines().filter(|line| line.starts_with('#')).any(|line| {
        let heading = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        heading.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "") == anchor
    })
}
