//! Chooses the parts of an installer image that are in use, and the order in which they go to the device.
//!
//! The old partition table goes first and the new one comes last, so a stick that is pulled out early is not
//! taken for a good one. Unused parts are found from the file systems: a hole in the file may still matter.

use std::fs::{File, Metadata};
use std::io::Cursor;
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
use uuid::Uuid;

use super::refusal::Shape;
use super::transfer::{Piece, Transfer};

pub struct Plan {
    image: File,
    table: Table,
    pieces: Vec<Piece>,
    pub has_node_config: bool,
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

    /// Gives the number of bytes that were written.
    pub fn write(&self, device: &File, size: u64, progress: &dyn Progress) -> Result<u64> {
        // Each end is cleared for a MiB, because other systems leave their signatures there.
        let encoded = self.table.encode(size)?;
        let zeros = |count: u64| usize::try_from(count).map(|count| vec![0; count]);
        let tail_start = encoded.tail_start + encoded.tail.len() as u64 - ALIGNMENT;
        let ends = [Piece::of(0, zeros(ALIGNMENT)?), Piece::of(tail_start, zeros(ALIGNMENT)?)];
        let table = [Piece::of(encoded.tail_start, encoded.tail), Piece::of(0, encoded.head)];
        let body = self.pieces.iter().map(|piece| piece.place.end - piece.place.start).sum::<u64>();
        let total = 2 * ALIGNMENT + body;

        let transfer = Transfer { image: &self.image, device };
        progress.step("Writing", Some(total));
        transfer.store(&ends, progress)?;
        transfer.store(&self.pieces, progress)?;
        progress.step("Reading back", Some(body));
        transfer.compare(&self.pieces, progress)?;
        transfer.store(&table, &Silent)?;
        transfer.compare(&table, &Silent)?;
        Ok(total)
    }
}
