//! Writes the parts of an installer image that are in use, and reads them back from the device itself.
//!
//! The old partition table goes first and the new one comes last, so a stick that is pulled out early is not
//! taken for a good one. Unused parts are found from the file systems: a hole in the file may still matter.

use std::fs::{File, Metadata};
use std::io::Cursor;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ashlar_formats::disk::{ALIGNMENT, Table};
use ashlar_formats::fat;
use ashlar_formats::image::{ESP_NODE_CONFIG, ESP_RELEASE};
use ashlar_formats::release::Release;
use ashlar_formats::signed::{self, Envelope};
use ashlar_formats::units::MIB;
use ashlar_image_builder::progress::{Progress, Silent};
use rustix::fs::{Advice, fadvise};
use uuid::Uuid;

use super::refusal::Shape;

const CHUNK: usize = 1 << 20;
/// Waiting for the device this often keeps the progress bar true.
const CHUNKS_PER_SYNC: usize = 64;

pub struct Plan {
    image: File,
    table: Table,
    pieces: Vec<Piece>,
    pub has_node_config: bool,
}

struct Piece {
    place: Range<u64>,
    /// None for what the image has at the same place.
    bytes: Option<Vec<u8>>,
}

impl Piece {
    fn of(start: u64, bytes: Vec<u8>) -> Self {
        Self { place: start..start + bytes.len() as u64, bytes: Some(bytes) }
    }
}

impl Plan {
    pub fn new(path: &Path, node_config: Option<&Envelope>) -> Result<Self> {
        Self::read(path, node_config)
            .with_context(|| format!("cannot use {}; delete it and try again", path.display()))
    }

    fn read(path: &Path, node_config: Option<&Envelope>) -> Result<Self> {
        let image = File::open(path)?;
        let mut table = Table::read(&mut &image, 512)?;
        let [esp, root] = &table.partitions[..] else {
            bail!("it does not have an installer's two partitions")
        };
        let manifest = fat::read(&image, esp.start..esp.end(), ESP_RELEASE, signed::MAX_SIZE as u64)?;
        let release: Release = Envelope::parse(&manifest.unwrap_or_default())?.claimed()?;
        ensure!(release.root.is_plausible() && release.root.size() <= root.size, "its root does not fit");

        let used = fat::used(&image, esp.start..esp.end())?.next_multiple_of(4096).min(esp.size);
        let mut esp_piece = Piece { place: esp.start..esp.start + used, bytes: None };
        if let Some(config) = node_config.map(Envelope::to_bytes) {
            let mut bytes = vec![
                0;
                usize::try_from(
                    (used + config.len() as u64 + MIB / 4).next_multiple_of(4096).min(esp.size)
                )?
            ];
            image.read_exact_at(&mut bytes, esp.start)?;
            fat::put(Cursor::new(&mut bytes), 0..esp.size, release.epoch, ESP_NODE_CONFIG, &config)?;
            esp_piece = Piece::of(esp.start, bytes);
        }
        let pieces =
            vec![esp_piece, Piece { place: root.start..root.start + release.root.size(), bytes: None }];

        // The stub names the medium that was booted by GUID, so two sticks must not share one.
        table.disk_guid = Uuid::new_v4();
        for partition in &mut table.partitions {
            partition.guid = Uuid::new_v4();
        }
        Ok(Self { image, table, pieces, has_node_config: node_config.is_some() })
    }

    /// The least that a device must be.
    pub fn shape(&self) -> Shape {
        Shape { size: self.table.image_size(), sector_size: self.table.sector_size }
    }

    pub fn is_read_from(&self, file: &Metadata) -> Result<bool> {
        let image = self.image.metadata()?;
        Ok((image.dev(), image.ino()) == (file.dev(), file.ino()))
    }

    /// Calls `work` with the offset and the bytes of each chunk of `pieces`.
    fn each_chunk<'a>(
        &self,
        pieces: impl IntoIterator<Item = &'a Piece>,
        mut work: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut buffer = vec![0; CHUNK];
        for Piece { place, bytes } in pieces {
            for offset in place.clone().step_by(CHUNK) {
                let length = usize::try_from(place.end - offset)?.min(CHUNK);
                match bytes {
                    Some(bytes) => work(offset, &bytes[usize::try_from(offset - place.start)?..][..length])?,
                    None => {
                        self.image
                            .read_exact_at(&mut buffer[..length], offset)
                            .context("cannot read the image")?;
                        work(offset, &buffer[..length])?;
                    }
                }
            }
        }
        Ok(())
    }

    fn store(&self, device: &File, pieces: &[&Piece], progress: &dyn Progress) -> Result<()> {
        let mut chunks = 0;
        self.each_chunk(pieces.iter().copied(), |offset, bytes| {
            device.write_all_at(bytes, offset)?;
            // This starts the device on the chunk, where it would otherwise wait for the sync.
            let _ = fadvise(device, offset, (bytes.len() as u64).try_into().ok(), Advice::DontNeed);
            chunks += 1;
            if chunks % CHUNKS_PER_SYNC == 0 {
                device.sync_data()?;
            }
            progress.advance(bytes.len() as u64);
            Ok(())
        })?;
        Ok(device.sync_data()?)
    }

    fn compare(&self, device: &File, pieces: &[&Piece], progress: &dyn Progress) -> Result<()> {
        // Otherwise the host's cache would answer.
        fadvise(device, 0, None, Advice::DontNeed)?;
        let mut found = vec![0; CHUNK];
        self.each_chunk(pieces.iter().copied(), |offset, bytes| {
            device.read_exact_at(&mut found[..bytes.len()], offset)?;
            ensure!(
                found[..bytes.len()] == *bytes,
                "it does not give back what was written near byte {offset}"
            );
            progress.advance(bytes.len() as u64);
            Ok(())
        })
    }

    /// Gives the number of bytes that were written.
    pub fn write(&self, device: &File, size: u64, progress: &dyn Progress) -> Result<u64> {
        // Each end is cleared for a MiB, because other systems leave their signatures there.
        let encoded = self.table.encode(size)?;
        let zeros = |count: u64| usize::try_from(count).map(|count| vec![0; count]);
        let tail_start = encoded.tail_start + encoded.tail.len() as u64 - ALIGNMENT;
        let [no_head, no_tail] = [Piece::of(0, zeros(ALIGNMENT)?), Piece::of(tail_start, zeros(ALIGNMENT)?)];
        let table = [&Piece::of(encoded.tail_start, encoded.tail), &Piece::of(0, encoded.head)];
        let body: Vec<_> = self.pieces.iter().collect();
        let size_of =
            |pieces: &[&Piece]| pieces.iter().map(|piece| piece.place.end - piece.place.start).sum::<u64>();
        let total = 2 * ALIGNMENT + size_of(&body);

        progress.step("Writing", Some(total));
        self.store(device, &[&no_head, &no_tail], progress)?;
        self.store(device, &body, progress)?;
        progress.step("Reading back", Some(size_of(&body)));
        self.compare(device, &body, progress)?;
        self.store(device, &table, &Silent)?;
        self.compare(device, &table, &Silent)?;
        Ok(total)
    }
}
