//! Decides, before the root is mounted, which half of the system's mirror a boot runs from.
//!
//! Firmware starts whichever disk it likes, and that may be one that was away. Its UKI goes on only if the other disk
//! would have started the same. Otherwise it gets the other's ESP, and the machine restarts.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_disk::ESP_NUMBER;
use uuid::Uuid;

use super::boot_files::{self, Depth, Source};
use super::half::{self, Half};
use crate::{console, install, task, update};

const COPY_LIMIT: Duration = Duration::from_secs(600);
/// How long a disk that cannot run alone waits for the other. As long as for any root.
const LEADER_TIME: Duration = Duration::from_secs(180);

/// Not a fault: the next boot will be the right one.
#[derive(Debug, thiserror::Error)]
#[error("the machine must restart")]
pub struct Restart;

/// `booted` is the disk that firmware started, a half of the mirror `id`. Gives the disk to run from.
pub async fn choose_disk(id: Uuid, booted: &str, has_root: bool) -> Result<String> {
    let _ = super::SYSTEM_ID.set(id);
    let halves = half::gather(id, LEADER_TIME).await;
    // If the mirror cannot run, the node starts without it and says why.
    let current = half::current(&halves).await.unwrap_or_default();
    let (own, others): (Vec<_>, Vec<_>) =
        current.into_iter().filter(Half::is_complete).partition(|half| half.disk.has_path(booted));
    let Some(leader) = others.into_iter().next().filter(|_| own.is_empty() || !has_root) else {
        return Ok(booted.into());
    };
    let name = leader.disk.name.clone();
    let behind = halves.into_iter().find(|half| half.disk.has_path(booted));
    if let (Some(behind), Some(entry)) = (behind, update::selected_entry()) {
        log::info!("{} was booted, and is behind {}", behind.disk, leader.disk);
        let catch_up = move || must_restart(&behind, entry.number, &leader);
        if task::blocking("bringing the booted disk up to date", COPY_LIMIT, catch_up).await? {
            console::say("ashlar: the disk that was booted had another version than its mirror; restarting");
            return Err(Restart.into());
        }
    }
    Ok(name)
}

fn must_restart(behind: &Half, number: u64, leader: &Half) -> Result<bool> {
    if boot_files::boots_the_same(behind, number, leader).unwrap_or(false) {
        return Ok(false);
    }
    // If the UKIs were the same already, another boot would end no differently.
    match boot_files::copy_esp(leader, behind, Depth::Everything) {
        Err(error) if !error.is::<Source>() => {
            log::warn!("cannot write the ESP of {}: {error:#}", behind.disk);
            let esp = leader.table.partition(ESP_NUMBER).context("it has no ESP")?;
            install::boot_next_from(esp.guid).with_context(|| {
                format!("firmware starts {}, which is outdated and cannot be written; pull it", behind.disk)
            })?;
            Ok(true)
        }
        copied => copied,
    }
}
