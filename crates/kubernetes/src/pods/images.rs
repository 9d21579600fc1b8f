//! Gives containerd the image's archives, pinned, since nothing could pull them again.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use ashlar_formats::kubernetes::IMAGES_FOLDER;
use serde::{Deserialize, Serialize};

use super::entries;
use crate::{COMMAND_LIMIT, command, read_json, replace};

const IMPORTED_FILE: &str = "imported.json";
const IMPORT_LIMIT: Duration = Duration::from_secs(1800);
const CTR: [&str; 4] = ["/usr/bin/ctr", "--namespace", "k8s.io", "images"];

#[derive(Serialize, Deserialize)]
struct Imported {
    /// The kernel's command line, which names the root's hash.
    root: String,
    /// Each image's name and digest.
    images: Vec<(String, String)>,
}

/// Every image that containerd has, with its digest.
async fn held() -> Result<Vec<(String, String)>> {
    let table = command(&[&CTR[..], &["list"]].concat(), "", IMPORT_LIMIT).await?;
    let row = |line: &str| {
        let mut columns = line.split_whitespace();
        Some((columns.next()?.into(), columns.nth(1)?.into()))
    };
    Ok(table.lines().skip(1).filter_map(row).collect())
}

pub async fn import() -> Result<()> {
    let root = fs::read_to_string("/proc/cmdline")?;
    if let Some(Imported { images, .. }) =
        read_json(IMPORTED_FILE).ok().filter(|it: &Imported| it.root == root)
    {
        let held = held().await?;
        if images.iter().all(|image| held.contains(image)) {
            return Ok(());
        }
    }
    let mut names = Vec::new();
    for archive in entries(IMAGES_FOLDER) {
        let said =
            command(&[&CTR[..], &["import", &archive.to_string_lossy()]].concat(), "", IMPORT_LIMIT).await?;
        for name in said.lines().filter_map(|line| line.strip_prefix("unpacking ")?.split(' ').next()) {
            command(
                &[&CTR[..], &["label", name, "io.cri-containerd.pinned=pinned"]].concat(),
                "",
                COMMAND_LIMIT,
            )
            .await?;
            log::info!("loaded {name}");
            names.push(name.to_owned());
        }
    }
    // Containerd does not sync what it unpacks.
    rustix::fs::syncfs(fs::File::open("/var/lib/containerd")?)?;
    let images = held().await?.into_iter().filter(|(name, _)| names.contains(name)).collect();
    Ok(replace(Path::new(IMPORTED_FILE), &serde_json::to_string(&Imported { root, images })?)?)
}
