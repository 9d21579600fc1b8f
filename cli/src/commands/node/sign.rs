//! Turns a node.toml into what a node obeys.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use ashlar_formats::node_config::{NodeConfig, SignedConfig};
use ashlar_formats::signed::Envelope;
use ashlar_image_builder::keys;
use ashlar_image_builder::manifest::{Plan, read_node_config};

use super::terminal::{self, IfThere};
use crate::commands::Context;

#[derive(clap::Args)]
pub struct Sign {
    /// The node config, in TOML
    file: PathBuf,
    /// Where to write the signed config. Without it: stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Sign {
    pub fn run(self, context: &Context) -> Result<()> {
        let signed = sign_config(context, &self.file)?.to_bytes();
        let Some(output) = self.output else { return terminal::json_text(str::from_utf8(&signed)?) };
        let is_input = output.canonicalize().ok() == Some(self.file.canonicalize()?);
        ensure!(!is_input, "that would overwrite {}; give --output another name", self.file.display());
        terminal::write_private(&output, &signed, IfThere::Replace)
    }
}

/// Reads, checks and signs a node config for the project's image. It supersedes any that was signed earlier.
pub(crate) fn sign_config(context: &Context, path: &Path) -> Result<Envelope> {
    sign(&context.dir, &read(&context.dir, path)?)
}

/// A checked config, with the present time as its serial.
pub fn read(project: &Path, path: &Path) -> Result<SignedConfig> {
    let plan = Plan::load(project)?;
    let config: NodeConfig = read_node_config(path, &plan.role_names())?;
    Ok(SignedConfig { image: plan.manifest.name, serial: terminal::now_ms(), config })
}

pub fn sign(project: &Path, config: &SignedConfig) -> Result<Envelope> {
    let key = keys::owner_key(project).context("only the owner's key can sign a node config")?;
    Envelope::sign(config, &key).context("cannot sign the node config")
}
