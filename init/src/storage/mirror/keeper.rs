//! Looks after one running mirror: notices a disk that fails or returns, reports, and scrubs.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use ashlar_formats::storage::{MirrorDisk, MirrorState, Scrub, VolumeState};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use uuid::Uuid;

use super::array::Activity;
use super::running::Mirror;
use super::{COPY_LIMIT, boot_files, half, report, root};
use crate::storage::DISK_LIMIT;
use crate::{devices, files, task};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const SCRUB_INTERVAL_SECONDS: u64 = 30 * 24 * 3600;

/// What the state volume remembers of a mirror.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    id: Uuid,
    /// When it was first seen, in seconds since 1970.
    since: u64,
    /// Those that it had when it last had two, so that a missing one can be named.
    disks: Vec<MirrorDisk>,
    last_scrub: Option<Scrub>,
}

impl Record {
    /// A clock that has been set far back makes it due too.
    fn is_scrub_due(&self, now: u64) -> bool {
        self.last_scrub.as_ref().map_or(self.since, |scrub| scrub.finished).abs_diff(now)
            >= SCRUB_INTERVAL_SECONDS
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn record_path(mirror: &Mirror) -> PathBuf {
    let name = mirror.volume.as_ref().map_or("system".into(), |name| format!("disk-{name}"));
    format!("/var/lib/ashlar/storage/mirrors/{name}.json").into()
}

async fn blocking<T: Send + 'static>(
    what: &str,
    mirror: &Arc<Mirror>,
    work: impl FnOnce(&Mirror) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mirror = mirror.clone();
    task::blocking(what, COPY_LIMIT, move || work(&mirror)).await
}

/// Ends when the mirror is closed, or the node stops.
pub async fn run(mirror: Arc<Mirror>) -> Result<()> {
    let mut power = mirror.node.power.subscribe();
    let stopping = async { drop(power.wait_for(Option::is_some).await) };
    tokio::select! {
        biased;
        () = stopping => Ok(()),
        ended = watch(&mirror) => ended,
        ended = mend(&mirror) => ended,
    }
}

/// Takes back a half that has returned, and keeps the root on the disks that the mirror has.
async fn mend(mirror: &Arc<Mirror>) -> Result<()> {
    let mut devices = devices::changes();
    if mirror.volume.is_none() {
        // The power may have been cut between a change and its copy.
        let copied = blocking("copying the boot files", mirror, |it| it.write_boot_files(|_| Ok(()))).await;
        copied.unwrap_or_else(|error| log::warn!("{error:#}"));
    }
    loop {
        devices.mark_unchanged();
        let mut fault = None;
        if mirror.volume.is_none() {
            fault =
                blocking("moving the root", mirror, |it| root::read_from(&it.node, it.halves())).await.err();
            let warning = fault.as_ref().map(|error| format!("the root may not outlive a disk: {error:#}"));
            mirror.node.warn("mirror's root", warning);
        }
        if let [leader] = &mirror.halves()[..] {
            let mut halves = half::of_mirror(mirror.id).await;
            halves.retain(|half| !half.is(leader) && mirror.outsider(half).is_none());
            if let Some(half) = halves.pop() {
                // The outcome is in the status.
                let _ = blocking("adding a disk", mirror, move |mirror| mirror.join(&half)).await;
            }
        }
        tokio::select! {
            () = mirror.changed.notified() => {}
            // Devices come in bursts.
            _ = devices.changed(), if mirror.halves().len() < 2 && fault.is_none() => sleep(LOOK_INTERVAL).await,
            () = sleep(Duration::from_secs(60)), if fault.is_some() => {}
        }
    }
}

async fn load(mirror: &Mirror) -> Result<Record> {
    let (path, id) = (record_path(mirror), mirror.id);
    let read =
        move || Ok(fs::read(path).ok().and_then(|bytes| serde_json::from_slice::<Record>(&bytes).ok()));
    let found = task::blocking("reading a mirror's record", DISK_LIMIT, read).await?;
    Ok(found.filter(|record| record.id == id).unwrap_or(Record { id, since: now(), ..Record::default() }))
}

async fn save(mirror: &Mirror, record: &Record) -> Result<()> {
    let (path, bytes) = (record_path(mirror), serde_json::to_vec(record)?);
    task::blocking("saving a mirror's record", DISK_LIMIT, move || files::replace(&path, &bytes, 0o600)).await
}

/// Gives what the boot files' part has found, once the kernel has begun its own.
fn begin_scrub(mirror: &Mirror) -> Result<Vec<String>> {
    let compare = |_: &half::Half| match (&mirror.volume, &mirror.halves()[..]) {
        (None, [first, second]) => boot_files::scrub(&mirror.node, [first, second]),
        _ => Ok(Vec::new()),
    };
    let findings = mirror.write(compare, |_, _, _| Ok(()));
    mirror.array.check()?;
    Ok(findings.unwrap_or_else(|error| vec![format!("the boot files cannot be read: {error:#}")]))
}

async fn watch(mirror: &Arc<Mirror>) -> Result<()> {
    let (node, volume) = (&mirror.node, mirror.volume.as_deref());
    let (mut record, mut saved) = (Record::default(), None);
    let (mut findings, mut whole_halves) = (None, None);
    loop {
        let look = blocking("looking at a mirror", mirror, |mirror| Ok(mirror.look())).await?;
        let count = look.members.iter().filter(|(_, is_in_sync)| *is_in_sync).count();
        if whole_halves.replace(count) != Some(count) {
            let note = |mirror: &Mirror| {
                mirror.note();
                Ok(())
            };
            blocking("writing a firmware variable", mirror, note).await?;
        }
        if saved.is_none() && node.status.borrow().storage.state == VolumeState::Mounted {
            let loaded = load(mirror).await?;
            let disks = if record.disks.is_empty() { loaded.disks.clone() } else { record.disks };
            record = Record { disks, ..loaded.clone() };
            saved = Some(loaded);
        }

        if mirror.is_closed() {
            return Ok(());
        }
        let mut status = report::of_running(volume, &look, &record.disks);
        if status.state != MirrorState::Synced {
            findings = None;
        }
        if look.members.len() == 2 {
            record.disks =
                look.members.iter().map(|(it, _)| MirrorDisk::new(&it.disk, Default::default())).collect();
        }
        let is_idle = status.state == MirrorState::Synced && look.activity == Activity::Idle;
        if let Some(findings) = findings.take_if(|_| is_idle) {
            let mismatched_bytes = mirror.array.mismatched_bytes()?;
            log::info!("a scrub has ended, with {mismatched_bytes} bytes that differ");
            record.last_scrub = Some(Scrub { finished: now(), mismatched_bytes, findings });
        }
        let begins = is_idle
            && saved.is_some()
            && (mirror.is_scrub_wanted.swap(false, Ordering::Relaxed) || record.is_scrub_due(now()));
        status.scrub_percent = status.scrub_percent.or(begins.then_some(0));
        status.last_scrub.clone_from(&record.last_scrub);
        report::show(node, volume, Some(status));

        if saved.as_ref().is_some_and(|saved| *saved != record) {
            // On a full volume it is tried again with the next change.
            save(mirror, &record).await.unwrap_or_else(|error| log::warn!("{error:#}"));
            saved = Some(record.clone());
        }
        if begins {
            findings = Some(blocking("beginning a scrub", mirror, begin_scrub).await?);
        }
        sleep(LOOK_INTERVAL).await;
    }
}

#[test]
fn a_scrub_is_due_a_month_after_the_last() {
    const DAY: u64 = 24 * 3600;
    let new = Record { since: 100 * DAY, ..Record::default() };
    let scrubbed =
        Record { last_scrub: Some(Scrub { finished: 130 * DAY, ..Scrub::default() }), ..new.clone() };
    assert_eq!([129, 130, 1].map(|day| new.is_scrub_due(day * DAY)), [false, true, true]);
    assert_eq!([131, 159, 160].map(|day| scrubbed.is_scrub_due(day * DAY)), [false, false, true]);
}
