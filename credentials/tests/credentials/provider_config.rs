//! Kubelet's provider configuration, as one file and as a directory.

use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use larder_credentials::Provider;
use larder_testkit::secrets::{calls, mount, script};
use tempfile::TempDir;

const HEADER: &str = "apiVersion: kubelet.config.k8s.io/v1\nkind: CredentialProviderConfig\n";

fn config(name: &str) -> String {
    format!(
        "{HEADER}providers:\n  - name: {name}\n    apiVersion: credentialprovider.kubelet.k8s.io/v1\n    \
         matchImages: [r.example]\n    defaultCacheDuration: 12h\n"
    )
}

/// Loads the providers and returns their names, joined. The programs `a` to `d` exist.
fn load(config: &Path) -> Result<String, String> {
    let bin = TempDir::new().unwrap();
    ["a", "b", "c", "d"].iter().for_each(|name| fs::write(bin.path().join(name), "").unwrap());
    let providers = Provider::load_all(config, bin.path()).map_err(|error| error.to_string())?;
    Ok(providers.iter().map(|provider| provider.to_string().replace("the provider ", "")).collect())
}

fn directory(files: &[(&str, String)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    dir
}

#[test]
fn a_directory_is_read_as_kubelet_reads_it() {
    let json = r#"{"providers": [{"name": "b", "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": ["r.example"], "defaultCacheDuration": "1h"}]}"#;
    let dir = directory(&[
        ("9.yml", format!("\u{feff}{}", config("a").replace('\n', "\r\n"))),
        ("10.json", json.into()),
        ("Z.yaml", config("c")),
        ("none.yaml", HEADER.into()),
        ("off.yaml.bak", config("d")),
        ("off.YAML", config("d")),
        ("folder.yaml/d.yaml", config("d")),
    ]);
    assert_eq!(load(dir.path()).as_deref(), Ok("bac"));
    symlink("off.yaml.bak", dir.path().join("link.yaml")).unwrap();
    assert_eq!(load(dir.path()).as_deref(), Ok("bacd"));

    let config_map = TempDir::new().unwrap();
    mount(config_map.path(), &[("a.yaml", config("a")), ("b.yaml", config("b"))]);
    assert_eq!(load(config_map.path()).as_deref(), Ok("ab"));
}

#[test]
fn a_mistake_in_a_directory_names_its_file() {
    for (second, words) in [
        (config("a"), "2.yaml repeats the provider \"a\" of "),
        (config("b").replace("providers", "Providers"), "2.yaml lists no `providers`"),
        ("cacheDir: /tmp".into(), "2.yaml lists no `providers`"),
        (String::new(), "2.yaml lists no `providers`"),
        ("providers: [".into(), "2.yaml is not a CredentialProviderConfig"),
    ] {
        let message = load(directory(&[("1.yaml", config("a")), ("2.yaml", second)]).path());
        assert!(message.as_ref().is_err_and(|text| text.contains(words)), "{message:?}");
    }
    for (file, words) in [("a.txt", "no file that ends in"), ("a.yaml", "lists no `providers`")] {
        assert!(load(directory(&[(file, HEADER.into())]).path()).unwrap_err().contains(words));
    }
}

#[tokio::test]
async fn a_plugin_gets_its_arguments_and_variables_as_they_were_typed() {
    let more = "    args: [007, 1e3, yes]\n    env: [{name: ID, value: 012345678901}]\n";
    let dir = directory(&[("config.yaml", config("' a '") + more)]);
    script(&dir.path().join("a"), r#"echo "$ID" >>"$0.calls""#);
    let providers = Provider::load_all(&dir.path().join("config.yaml"), dir.path()).unwrap();
    providers[0].logins("r.example", "team", Duration::from_secs(60)).await.unwrap_err();
    let calls = calls(&dir.path().join("a"));
    assert!(calls[0].starts_with("007 1e3 yes {") && calls[1] == "012345678901", "{calls:?}");
}

#[test]
fn fuzz_no_mistake_prints_the_value_of_a_variable() {
    let text = config("a") + "    env:\n      - name: TOKEN\n        value: hunter2\n";
    let words = ["\"", "{", "[", ":", "- ", "*", "&", "é", "null", "\t", "\r\n", "\u{feff}"];
    let (dir, mut outcomes) = (directory(&[("a", String::new())]), [0, 0]);
    for mut case in larder_testkit::fuzz::cases(2000) {
        // A mutation can turn the secret into a name, which may be shown. So the assertion below
        // applies only while the secret is still a value.
        let mutated = case.mutate_text(&text, &words);
        fs::write(dir.path().join("config"), &mutated).unwrap();
        let error = Provider::load_all(&dir.path().join("config"), dir.path()).err();
        outcomes[usize::from(error.is_none())] += 1;
        if mutated.matches("hunter2").count() == 1 && mutated.ends_with("        value: hunter2\n")
        {
            assert!(!format!("{error:?}").contains("hunter2"), "{mutated}: {error:?}");
        }
    }
    assert!(outcomes.iter().all(|count| *count > 20), "{outcomes:?}");
}
