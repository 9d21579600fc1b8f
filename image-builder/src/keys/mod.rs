//! A project's keys.

use std::path::Path;

use anyhow::{Result, bail};
use ashlar_formats::image::Trust;
use ed25519_dalek::SigningKey;

use crate::contents::SecureBoot;

pub struct Keys {
    trust: Trust,
}

/// EFI signature lists.
pub struct SignatureLists {
    pub pk: Vec<u8>,
    pub kek: Vec<u8>,
    pub db: Vec<u8>,
}

pub fn generate(_keys_dir: &Path, _name: &str) -> Result<()> {
    bail!("keys cannot be made yet")
}

impl Keys {
    pub fn load(_project_dir: &Path, _secure_boot: &SecureBoot) -> Result<Self> {
        bail!("keys cannot be read yet")
    }

    pub fn trust(&self) -> Trust {
        self.trust.clone()
    }
}

pub fn owner_key(_project_dir: &Path) -> Result<SigningKey> {
    bail!("keys cannot be read yet")
}

pub fn recovery_identity(_project_dir: &Path) -> Result<age::x25519::Identity> {
    bail!("keys cannot be read yet")
}

pub fn signature_lists(_project_dir: &Path) -> Result<SignatureLists> {
    bail!("keys cannot be read yet")
}
