//! Unpacks .deb files, tar archives and folders into the cache. Nothing in them is ever run.

use std::fs::{self, File, Metadata};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::cache::{Item, MAX_ENTRIES, Packer};
use crate::tree;

/// The most memory that an xz stream may ask for.
const XZ_MEMORY: u64 = 256 << 20;

/// Takes gzip, xz or zstd off, going by the first bytes.
pub fn decompressed<'a>(input: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut input = BufReader::with_capacity(64 << 10, input);
    Ok(match input.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            let stream =
                liblzma::stream::Stream::new_stream_decoder(XZ_MEMORY, liblzma::stream::CONCATENATED)?;
            Box::new(liblzma::bufread::XzDecoder::new_stream(input, stream))
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(input)?),
        _ => Box::new(input),
    })
}

pub fn unpack(archive: &Path, packer: &mut Packer) -> Result<()> {
    let mut input = BufReader::new(File::open(archive)?);
    if !input.fill_buf()?.starts_with(b"!<arch>\n") {
        return unpack_tar(input, packer);
    }
    let mut members = ar::Archive::new(input);
    while let Some(member) = members.next_entry().transpose()? {
        if member.header().identifier().starts_with(b"data.tar") {
            return unpack_tar(member, packer);
        }
    }
    bail!("it is not a Debian package: it has no data.tar")
}

fn unpack_tar(input: impl Read, packer: &mut Packer) -> Result<()> {
    let mut archive = tar::Archive::new(decompressed(input)?);
    for (index, entry) in archive.entries()?.enumerate() {
        ensure!(
            entry.is_ok() || index > 0,
            "it is neither a .deb nor a tar archive (plain, gzip, xz or zstd); \
             to use it as it is, give `to` and no `take`"
        );
        let entry = entry?;
        let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let target = entry.link_name_bytes().map(|name| String::from_utf8_lossy(&name).into_owned());
        match (entry.header().entry_type(), target) {
            (EntryType::Directory, _) => packer.add(&path, Item::Dir)?,
            (EntryType::Symlink, Some(target)) => packer.add(&path, Item::Link(target))?,
            (EntryType::Link, Some(target)) => packer.add_hard_link(&path, &target)?,
            (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, _) => {
                packer.add_file(&path, entry.header().mode()? & 0o100 != 0, entry)?;
            }
            _ => {}
        }
    }
    Ok(())
}

pub fn is_executable(metadata: &Metadata) -> bool {
    metadata.permissions().mode() & 0o100 != 0
}

pub fn link_target(link: &Path) -> Result<String> {
    let target = fs::read_link(link)?.into_os_string().into_string().ok();
    target.with_context(|| format!("the link {} points to a name that is not UTF-8", link.display()))
}

/// Everything under `dir` by relative path, sorted. Links are listed and not followed.
pub fn walk(dir: &Path) -> Result<Vec<(String, Metadata)>> {
    let (mut found, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(folder) = folders.pop() {
        let path = dir.join(&folder);
        let context = || format!("cannot read {}", path.display());
        for entry in fs::read_dir(&path).with_context(context)? {
            let entry = entry.with_context(context)?;
            let Ok(name) = entry.file_name().into_string() else {
                bail!("the name of {} is not UTF-8; rename it", entry.path().display());
            };
            let metadata = entry.metadata().with_context(context)?;
            if metadata.is_dir() {
                folders.push(format!("{folder}{name}/"));
            }
            found.push((format!("{folder}{name}"), metadata));
            ensure!(found.len() <= MAX_ENTRIES, "{} holds more than {MAX_ENTRIES} files", dir.display());
        }
    }
    found.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    Ok(found)
}

/// Stores what is in `dir` as lying under `prefix`.
pub fn unpack_folder(dir: &Path, prefix: &str, packer: &mut Packer) -> Result<()> {
    for (name, metadata) in walk(dir)? {
        let (host, path) = (dir.join(&name), tree::join(prefix, &name));
        if metadata.is_symlink() {
            packer.add(&path, Item::Link(link_target(&host)?))?;
        } else if metadata.is_file() {
            packer.add_file(&path, is_executable(&metadata), File::open(host)?)?;
        }
    }
    Ok(())
}
