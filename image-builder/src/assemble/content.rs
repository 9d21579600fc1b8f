//! Reads the contents of a tree's files, and notices one whose size has changed since it was chosen.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use crate::tree::Content;

pub fn read(content: &Content) -> Result<Cow<'_, [u8]>> {
    read_part(content, 0, content.size())
}

pub fn read_part(content: &Content, offset: u64, length: u64) -> Result<Cow<'_, [u8]>> {
    let length = usize::try_from(length)?;
    match content {
        Content::Bytes(bytes) => Ok(bytes[usize::try_from(offset)?..][..length].into()),
        Content::Host { path, size } => {
            let read = || {
                let file = File::open(path)?;
                ensure!(file.metadata()?.len() == *size, "it changed during the build; build again");
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset)?;
                Ok(bytes.into())
            };
            read().with_context(|| format!("cannot read {}", path.display()))
        }
    }
}
