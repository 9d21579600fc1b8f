//! Finds out what each disk holds. It only reads.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_disk::{ESP_NUMBER, ESP_TYPE, Table, fat};
use ashlar_formats::disk::DiskInfo;
use ashlar_formats::image::{ESP_RELEASE, ImageInfo};
use ashlar_formats::install::{ESP_RECORD, Record};
use ashlar_formats::release::Release;
use ashlar_formats::signed::{self, Envelope};
use futures_util::future::join_all;

use super::choice::{Disk, Holds, Installation};
use crate::node::{Node, Origin};
use crate::task;

/// Enough for a disk to spin up.
const READ_LIMIT: Duration = Duration::from_secs(90);

pub async fn disks(node: &Arc<Node>) -> Result<Vec<Disk>> {
    let listed =
        task::blocking("listing the disks", READ_LIMIT, || Ok(ashlar_disk::list(Path::new("/sys")))).await?;
    let look = |info: DiskInfo| async {
        let is_medium = matches!(&node.origin, Origin::Medium { disk } if info.has_path(disk));
        let (node, opened) = (node.clone(), info.clone());
        let read = move || holds(&File::open(opened.device())?, opened.sector_size, &node.image);
        let holds = task::blocking("reading it", READ_LIMIT, read).await;
        Disk {
            info,
            is_medium,
            holds: holds.unwrap_or_else(|error| Holds::Data(format!("unknown data ({error:#})"))),
        }
    };
    Ok(join_all(listed.into_iter().filter(|info| info.size > 0).map(look)).await)
}

pub fn holds(mut disk: &File, sector_size: u32, image: &ImageInfo) -> Result<Holds> {
    let contents = ashlar_disk::probe(&mut disk, sector_size)?;
    if contents.is_blank() {
        return Ok(Holds::Nothing);
    }
    // An image for the other sector size does not boot.
    let table = match Table::read(&mut disk, sector_size) {
        Ok(table) if table.is_ashlar() => table,
        Ok(table) if table.partitions.iter().any(|partition| partition.kind == ESP_TYPE) => {
            return Ok(Holds::System(format!("another system ({contents})")));
        }
        _ => return Ok(Holds::Data(contents.to_string())),
    };
    let esp = table.partition(ESP_NUMBER).context("it has no ESP")?;
    let read = |path| fat::read(disk, esp.start..esp.end(), path, signed::MAX_SIZE as u64).ok().flatten();

    // An installation whose manifest is damaged may still hold state, so it counts as one.
    let manifest = read(ESP_RELEASE).and_then(|bytes| Envelope::parse(&bytes).ok());
    let claimed = manifest.as_ref().and_then(|manifest| manifest.claimed::<Release>().ok());
    if let Some(other) = claimed.filter(|release| release.name != image.name) {
        return Ok(Holds::System(format!("an installation of the image {:?}", other.name)));
    }
    // A record that cannot be read must not bring a reinstallation about.
    let reinstalls = match fat::read(disk, esp.start..esp.end(), ESP_RECORD, 4096) {
        Ok(None) => Some(0),
        Ok(Some(bytes)) => serde_json::from_slice(&bytes).ok().map(|record: Record| record.reinstall),
        Err(_) => None,
    };
    Ok(Holds::Installation(Installation {
        esp: esp.guid,
        mirror: table.state().and_then(|state| state.mirror()),
        is_ours: manifest.is_some_and(|manifest| manifest.open::<Release>(&image.trust.release).is_ok()),
        reinstalls: reinstalls.unwrap_or(u32::MAX),
    }))
}
