//! Keeps the role manager's [`Note`]s on the ESP.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use ashlar_disk::fat::editor::Editor;
use ashlar_disk::{ESP_NUMBER, ESP_SIZE, fat, partition_device};
use ashlar_formats::control::Note;
use ashlar_formats::units::MIB;
use tokio::sync::Mutex;

use crate::node::{Node, Origin};
use crate::storage::mirror;
use crate::{files, task};

const DISK_TIME: Duration = Duration::from_secs(25);

/// Those that have been read or written in this boot.
static KNOWN: Mutex<BTreeMap<Note, Option<String>>> = Mutex::const_new(BTreeMap::new());

fn path(note: Note) -> &'static str {
    match note {
        Note::Revoked => "ashlar/revoked.1",
        Note::Beacon => "ashlar/beacon.1",
    }
}

pub async fn read(node: &Node, note: Note) -> Result<Option<String>> {
    let mut known = KNOWN.lock().await;
    if let (Origin::Disk { disk, .. }, false) = (&node.origin, known.contains_key(&note)) {
        let partition = partition_device(&mirror::leading_disk(disk), ESP_NUMBER);
        let read = move || Ok(fat::read(File::open(partition)?, 0..ESP_SIZE, path(note), MIB)?);
        let bytes = task::blocking("reading the ESP", DISK_TIME, read).await?;
        known.insert(note, bytes.map(|bytes| String::from_utf8_lossy(&bytes).into()));
    }
    Ok(known.get(&note).cloned().flatten())
}

pub async fn write(node: &Node, note: Note, text: String) -> Result<()> {
    if read(node, note).await.is_ok_and(|old| old.as_ref() == Some(&text)) {
        return Ok(());
    }
    let mut known = KNOWN.lock().await;
    if let Origin::Disk { disk, .. } = &node.origin {
        let (disk, text) = (disk.clone(), text.clone());
        known.remove(&note);
        task::blocking("writing to the ESP", DISK_TIME, move || {
            mirror::write_esps(&disk, |partition| {
                let device = files::open_alone(partition)?;
                Ok(Editor::open(&device)?.put(
                    path(note),
                    (text.as_bytes(), text.len() as u64),
                    |_| Ok(()),
                )?)
            })
        })
        .await?;
    }
    known.insert(note, Some(text));
    Ok(())
}
