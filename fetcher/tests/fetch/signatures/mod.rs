//! Verifying the cosign signatures of images.

mod keyless;
mod referrers;
mod rules;
mod separate_repository;
