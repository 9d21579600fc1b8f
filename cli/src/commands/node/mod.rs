//! Commands: node.

use std::path::Path;
use std::time::SystemTime;

use ashlar_formats::node_config::SignedConfig;
use ashlar_formats::signed::Envelope;
use ashlar_image_builder::keys;
use ashlar_image_builder::manifest::{Plan, read_node_config};

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(_context: &super::Context, command: Command) -> anyhow::Result<std::process::ExitCode> {
    match command {}
}

/// Reads, checks and signs a node config for the project's image. It supersedes any that was signed earlier.
pub(super) fn sign_config(context: &super::Context, path: &Path) -> anyhow::Result<Envelope> {
    let plan = Plan::load(&context.dir)?;
    let config = read_node_config(path, &plan.role_names())?;
    let serial = SystemTime::UNIX_EPOCH.elapsed()?.as_millis().try_into()?;
    let signed = SignedConfig { image: plan.manifest.name, serial, config };
    Ok(Envelope::sign(&signed, &keys::owner_key(&context.dir)?)?)
}
