//! Turns a node's roles into services that it asks init to run, and serves the node's API.
//!
//! It holds nothing that init does not: it may be killed at any moment, and services keep running. Its parts
//! share only init's socket, so none waits on another, and one that fails is started again alone.

mod init;
mod jobs;
mod parts;
mod roles;

use std::sync::Arc;

use ashlar_formats::control::SOCKET_PATH;
use ashlar_formats::image::ImageInfo;

use crate::init::Init;

/// Runs for as long as the node does.
pub async fn run(image: ImageInfo) {
    let image = Arc::new(image);
    let init = Init::at(SOCKET_PATH.into());
    parts::keep("roles", (init, image.clone()), |(init, image)| roles::run(init, image));
    if image.layers.iter().any(|layer| layer == "jobs") {
        parts::keep("jobs", image, jobs::run);
    }
    std::future::pending().await
}
