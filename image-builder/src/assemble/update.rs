//! The update file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use ashlar_disk::SLOT_A_START;
use ashlar_formats::image::ImageInfo;
use ashlar_formats::release::Blob;
use ashlar_formats::signed::Envelope;
use ashlar_formats::units::as_usize;
use ashlar_formats::update::{self, Header, Offers};
use ashlar_uefi::section_offsets;

use super::boot_files::BootFiles;
use super::disk;
use crate::keys::Keys;

/// `system` is the disk that the root was written to.
pub fn write(file: &File, info: &ImageInfo, boot: &BootFiles, keys: &Keys, system: &File) -> Result<()> {
    let (release, uki) = (&boot.release, boot.uki());
    let pieces = update::pieces(&section_offsets(uki), release.uki.size).into_iter();
    let mut header = Header {
        format: update::FORMAT,
        name: release.name.clone(),
        version: release.version.clone(),
        kubernetes: info.kubernetes.clone(),
        root: release.root,
        index: Blob::of(&[]),
        uki: release.uki,
        uki_pieces: pieces.map(|piece| Blob::of(&uki[as_usize(piece.start)..as_usize(piece.end)])).collect(),
        loader: Blob::of(boot.loader.as_ref()),
        offers: Some(Offers {
            owners: info.trust.owner.clone(),
            roles: info
                .roles
                .iter()
                .map(|(name, role)| (name.clone(), role.services.keys().cloned().collect()))
                .collect(),
            layers: info.layers.iter().cloned().collect(),
            mirrors: true,
            etcd: info.etcd.clone(),
        }),
    };
    let index = header.index_place();
    header.index = update::hash_range(system, SLOT_A_START + index.start..SLOT_A_START + index.end)?;
    let start = update::file_start(&Envelope::sign(&header, &keys.release)?);
    let base = start.len() as u64;
    file.write_all_at(&start, 0)?;
    disk::copy_root(system, boot, file, base)?;
    file.write_all_at(uki, base + header.uki_place().start)?;
    Ok(file.write_all_at(boot.loader.as_ref(), base + header.loader_place().start)?)
}
