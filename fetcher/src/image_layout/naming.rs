//! Decides which URL each image of a layout is imported under.

use larder_cache::Digest;

use super::{CONTAINERD_NAME, KEY, REF_NAME, URL, manifest::LayoutDescriptor};
use crate::{
    error::{Code, Error, printable},
    request::Source,
};

type NamedImage = Result<(Source, Digest), Error>;

pub(super) fn assign(
    images: &[LayoutDescriptor],
    name: Option<&str>,
) -> Result<Vec<NamedImage>, Error> {
    let Some(text) = name.map(str::trim) else {
        return Ok(images.iter().map(|image| named(image, own_name(image))).collect());
    };
    let given: Source = text.parse()?;
    let is_repository = given.reference().is_some()
        && !text.rsplit('/').next().unwrap_or_default().contains([':', '@']);
    let is_alone = images.len() == 1;
    if is_repository && !is_alone && images.iter().all(|image| own_name(image).is_ok()) {
        let detail = "every image has a name already; give a whole URL to pick and rename one";
        return Err(Error::new(Code::InvalidRequest, detail));
    }
    if is_repository {
        let within = |image: &LayoutDescriptor| match (tag(image), own_name(image)) {
            (_, Ok(own)) if !is_alone => Ok(own),
            (Some(tag), _) => format!("{text}:{tag}").parse(),
            (None, _) if is_alone => Ok(given.clone()),
            (None, _) => format!("{text}@{}", image.digest).parse(),
        };
        return Ok(images.iter().map(|image| named(image, within(image))).collect());
    }
    let wanted_tag = given.reference().and_then(|reference| reference.tag.clone());
    let match_score = |image: &LayoutDescriptor| match given.digest() {
        _ if own_name(image).is_ok_and(|own| own.name().key() == given.name().key()) => 2,
        Some(digest) => u8::from(image.digest() == Some(digest)),
        None => u8::from(wanted_tag.is_some() && tag(image) == wanted_tag),
    };
    let best = images.iter().map(match_score).max().unwrap_or(0).max(u8::from(!is_alone));
    let mut chosen: Vec<_> = images.iter().filter(|image| match_score(image) == best).collect();
    chosen.dedup_by_key(|image| &image.digest);
    match chosen[..] {
        [image] => Ok(vec![named(image, Ok(given))]),
        _ => {
            let all = images.iter().take(20).map(describe).collect::<Vec<_>>().join(", ");
            let detail = format!("{given} does not pick one of its images, which are {all}");
            Err(Error::new(Code::InvalidRequest, detail))
        }
    }
}

fn named(image: &LayoutDescriptor, source: Result<Source, Error>) -> NamedImage {
    let digest = image.digest().ok_or_else(|| {
        Error::new(Code::NoModule, format!("{} has no SHA-256 digest", describe(image)))
    })?;
    Ok((source?, digest))
}

fn own_name(image: &LayoutDescriptor) -> Result<Source, Error> {
    // skopeo and crane put a whole reference where the specification has a tag.
    let reference = image.annotation(REF_NAME).filter(|name| name.contains('/'));
    let Some(url) = image.annotation(URL).or(image.annotation(CONTAINERD_NAME)).or(reference)
    else {
        let detail = format!(
            "the layout does not say where {} came from; give its URL with --name",
            describe(image)
        );
        return Err(Error::new(Code::InvalidRequest, detail));
    };
    let source: Source = url.parse()?;
    Ok(match image.annotation(KEY).and_then(|key| key.parse().ok()) {
        Some(key) => source.with_key(key),
        None => source,
    })
}

fn tag(image: &LayoutDescriptor) -> Option<String> {
    match own_name(image) {
        Ok(own) => own.reference()?.tag.clone(),
        Err(_) => image.annotation(REF_NAME).filter(|it| !it.contains([':', '@'])).map(Into::into),
    }
}

fn describe(image: &LayoutDescriptor) -> String {
    let name = [URL, CONTAINERD_NAME, REF_NAME].iter().find_map(|key| image.annotation(key));
    format!("`{}`", printable(name.unwrap_or(&image.digest), 200))
}
