//! Verifying the cosign signatures of images.

mod keyless;
mod rules;
mod separate_repository;
