//! Starts containerd. A proxy's URL may hold a password, so it comes from a file and not from the service's spec.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

pub const CONFIG_FILE: &str = "config.toml";
pub const VARIABLES_FILE: &str = "variables.json";

pub fn launch() -> Result<Infallible> {
    let variables: BTreeMap<String, String> = crate::read_json(VARIABLES_FILE)?;
    let error = Command::new("/usr/bin/containerd").args(["--config", CONFIG_FILE]).envs(variables).exec();
    Err(error).context("cannot start containerd")
}
