//! The initramfs: microcode in a plain cpio archive, where the kernel looks for it, then the rest in zstd.
//!
//! The kernel takes any number of zstd frames so long as each ends with an entry, so frames are made on all
//! cores. Firmware hashes the initramfs several times, which costs more than the kernel takes to expand it.

use std::io::Write;

use anyhow::{Context, Result};
use cpio::newc::{Builder, ModeFileType, trailer};
use rayon::prelude::*;

use super::content;
use crate::tree::{Entry, Kind, Tree};

const LEVEL: i32 = 9;
/// A frame ends with the entry that takes it to this size.
const FRAME_SIZE: u64 = 4 << 20;

type Numbered<'a> = (u32, (&'a str, &'a Entry));

fn entries(tree: &Tree) -> Vec<Numbered<'_>> {
    (1..).zip(tree.iter().skip(1)).collect()
}

/// The kernel finds microcode in the archive itself. Without its folders, it does not also unpack a copy.
fn without_folders(tree: &Tree) -> Vec<Numbered<'_>> {
    entries(tree).into_iter().filter(|(_, (_, entry))| !matches!(entry.kind, Kind::Dir)).collect()
}

fn archive(entries: &[Numbered], epoch: u64, is_last: bool) -> Result<Vec<u8>> {
    let mut archive = Vec::new();
    for &(number, (path, entry)) in entries {
        let (file_type, data) = match &entry.kind {
            Kind::Dir => (ModeFileType::Directory, [][..].into()),
            Kind::File(file) => (ModeFileType::Regular, content::read(file)?),
            Kind::Symlink(target) => (ModeFileType::Symlink, target.as_bytes().into()),
        };
        let size =
            u32::try_from(data.len()).with_context(|| format!("{path} is too large for an initramfs"))?;
        let mut writer = Builder::new(path.trim_start_matches('/'))
            .ino(number)
            .mode(entry.mode.into())
            .set_mode_file_type(file_type)
            .uid(entry.uid)
            .gid(entry.gid)
            .mtime(u32::try_from(epoch).unwrap_or(u32::MAX))
            .write(&mut archive, size);
        writer.write_all(&data)?;
        writer.finish()?;
    }
    Ok(if is_last { trailer(archive)? } else { archive })
}

pub fn build(microcode: Option<&Tree>, tree: &Tree, epoch: u64) -> Result<Vec<u8>> {
    let entries = entries(tree);
    let mut size = 0;
    let frames: Vec<_> = entries
        .chunk_by(|(_, (_, entry)), _| {
            size += if let Kind::File(file) = &entry.kind { file.size() } else { 0 };
            size < FRAME_SIZE || std::mem::take(&mut size) == 0
        })
        .collect();
    let compress = |(index, frame): (usize, &&[Numbered])| {
        Ok(zstd::bulk::compress(&archive(frame, epoch, index + 1 == frames.len())?, LEVEL)?)
    };
    let frames = frames.par_iter().enumerate().map(compress).collect::<Result<Vec<_>>>()?;

    let mut initramfs =
        microcode.map_or(Ok(Vec::new()), |tree| archive(&without_folders(tree), epoch, true))?;
    initramfs.reserve_exact(frames.iter().map(Vec::len).sum());
    frames.iter().for_each(|frame| initramfs.extend(frame));
    Ok(initramfs)
}
