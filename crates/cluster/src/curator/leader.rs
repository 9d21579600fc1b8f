//! What the curator beside etcd's leader does for the whole cluster: seats members, and keeps etcd small.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ashlar_api::tonic::Status;
use ashlar_api::v1::{DefragmentOrder, NodeRecord};
use ashlar_formats::units::ByteSize;
use tokio::time::{Instant, sleep, timeout};

use super::Curator;
use super::etcd_members::{Situation, Step, is_settled, next_step};
use super::records::{Change, Edit, Records};
use super::rules::is_voter;
use super::store::Open;
use crate::etcd::proto::StatusResponse;
use crate::etcd::{Etcd, FILE_LIMIT, quota};

const PAUSE: Duration = Duration::from_millis(500);
/// Between looks at a cluster with nothing to do.
const REST: Duration = Duration::from_secs(4);
/// Between looks at members that are as the records want them, while those do not change.
const SETTLED_REST: Duration = Duration::from_secs(20);
pub const WHO: &str = "the curator";
/// A smaller file is not worth the pause that defragmenting it costs.
const WORTH_DEFRAGMENTING: i64 = 8 << 20;
/// What must stay free beside the new file, for etcd's log.
const SPARE_ROOM: u64 = 128 << 20;
/// Between compactions while etcd is over its quota.
const HURRY: Duration = Duration::from_secs(15);
/// Between tries to make room in an etcd that is full of live data.
const FULL_RETRY: Duration = Duration::from_secs(3600);
/// Etcd's folder is beside the curator's own.
const ETCD_FOLDER: &str = "../etcd";

pub fn plain(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}

impl Curator {
    /// Its own folder is on etcd's disk.
    pub(super) fn file_limit(&self) -> std::io::Result<u64> {
        quota::file_limit(Path::new("."), self.charter.quota)
    }

    fn quota(&self, records: &Records) -> Result<u64> {
        let set = records.settings.etcd_quota.map(|quota| quota.0);
        Ok(quota::current(self.file_limit()?, self.charter.quota, set))
    }

    /// The bytes that etcd holds, and its quota.
    pub async fn etcd_usage(&self) -> Result<(u64, u64)> {
        let Open { etcd, records } = self.store.current().map_err(plain)?;
        Ok((etcd.status().await.map_err(plain)?.db_size_in_use.unsigned_abs(), self.quota(&records)?))
    }

    /// Etcd's status, if this node leads.
    async fn status_as_leader(&self) -> Option<StatusResponse> {
        let status = self.store.current().ok()?.etcd.status().await.ok()?;
        (status.leader == status.header?.member_id).then_some(status)
    }

    /// After a pause: the latest records, if this node leads.
    async fn leading(&self) -> Option<Open> {
        sleep(PAUSE).await;
        self.status_as_leader().await?;
        self.store.latest().await.ok()
    }

    async fn edit(&self, id: &str, event: String, edit: impl Fn(&mut NodeRecord)) -> Result<(), Status> {
        let decide = |records: &Records| {
            let Some(mut node) = records.nodes.get(id).map(|node| (**node).clone()) else {
                return Ok(Change::default());
            };
            edit(&mut node);
            Ok(Change::node(node, event.clone()))
        };
        self.store.change(WHO, decide).await.map(drop)
    }

    async fn take(&self, etcd: &Etcd, step: &Step, judged_at: i64) -> Result<(), Status> {
        match step {
            Step::Record { node, seat } => {
                let place = seat.as_ref().map_or("has left etcd", |seat| {
                    if seat.voter { "votes in etcd" } else { "is a learner in etcd" }
                });
                // A curator that has lost the lead meanwhile must not write what it saw back then.
                let decide = |records: &Records| match records
                    .nodes
                    .get(node)
                    .filter(|_| records.revision == judged_at)
                {
                    Some(old) => Ok(Change::node(
                        NodeRecord { seat: seat.clone(), ..(**old).clone() },
                        format!("{node} {place}"),
                    )),
                    None => Ok(Change::default()),
                };
                self.store.change(WHO, decide).await.map(drop)
            }
            Step::AddLearner(node) => etcd.add_learner(node).await,
            Step::Promote(member) => etcd.promote(member.member_id).await,
            Step::Remove(member) => etcd.remove(member.member_id).await,
            Step::MoveLeader(member) => etcd.move_leader(member.member_id).await,
            Step::GiveUp(member) => {
                etcd.remove(member.member_id).await?;
                let event = format!("{} did not catch up with etcd in time", member.node);
                self.edit(&member.node, event, |node| node.failed_joins += 1).await
            }
        }
    }
}

pub async fn reconcile_members(curator: Arc<Curator>) -> Result<()> {
    let (mut learner_since, mut said) = (None, String::new());
    loop {
        let Some(open) = curator.leading().await else {
            learner_since = None;
            sleep(2 * PAUSE).await;
            continue;
        };
        let Open { etcd, records } = &open;
        let members = etcd.members().await.map_err(plain)?;
        let learner = members.iter().find(|member| !member.voter).map(|member| member.member_id);
        learner_since =
            learner.map(|id| learner_since.filter(|(known, _)| *known == id).unwrap_or((id, Instant::now())));
        if is_settled(records, &members) {
            let mut opens = curator.store.open.subscribe();
            let changed =
                opens.wait_for(|now| now.as_ref().is_none_or(|now| now.records.revision != records.revision));
            let _ = timeout(SETTLED_REST, changed).await;
            continue;
        }
        let survey = curator.survey(&open).await;
        // A learner's curator cannot serve yet, so its node's heartbeat has to do.
        let healthy = records.nodes.values().filter(|node| !is_voter(node) && survey.is_healthy(&node.id));
        let alive = healthy.map(|node| node.id.clone()).chain(survey.members.iter().cloned()).collect();
        let learner_overdue =
            learner_since.is_some_and(|(_, since)| since.elapsed() > records.settings.join_timeout.0);
        let Some(step) = next_step(&Situation {
            records,
            members: &members,
            leader: &curator.id,
            alive: &alive,
            learner_overdue,
        }) else {
            continue;
        };
        if let Err(status) = curator.take(etcd, &step, records.revision).await {
            let waiting = format!("cannot {step} yet: {}", status.message());
            if std::mem::replace(&mut said, waiting.clone()) != waiting {
                log::info!("{waiting}");
            }
        }
    }
}

/// Keeps one interval of history, and lifts the stop that a full quota puts on all writes.
pub async fn compact_and_defragment(curator: Arc<Curator>) -> Result<()> {
    let mut mark: Option<(i64, Instant)> = None;
    // The file's size after a defragmenting that did not end the alarm, and when that was.
    let mut still_full: Option<(i64, Instant)> = None;
    loop {
        let interval =
            curator.store.current().map_or(REST, |open| open.records.settings.compaction_interval.0);
        sleep(PAUSE + interval.min(REST)).await;
        let (Some(status), Ok(open)) = (curator.status_as_leader().await, curator.store.current()) else {
            continue;
        };
        let Open { etcd, records } = &open;
        // Asking for the alarms goes through every member's log and disk.
        let full =
            if status.errors.is_empty() { Vec::new() } else { etcd.full_members().await.map_err(plain)? };
        if records.holds_keys && full.is_empty() {
            // A user that etcd confines can still read any key through a nested transaction (CVE-2026-33343).
            let drop_keys = |_: &Records| Ok(Change { edits: vec![Edit::DropKeys], event: None });
            curator.store.change(WHO, drop_keys).await.map_err(plain)?;
        }
        let revision = status.header.unwrap_or_default().revision;
        // What is only history does not count against the quota.
        let is_over_quota = status.db_size_in_use.unsigned_abs() > curator.quota(records)?;
        let (marked, since) = *mark.get_or_insert((revision, Instant::now()));
        let interval = records.settings.compaction_interval.0;
        if full.is_empty() && since.elapsed() < if is_over_quota { interval.min(HURRY) } else { interval } {
            continue;
        }
        mark = Some((revision, Instant::now()));
        etcd.compact(if full.is_empty() { marked } else { revision }).await.map_err(plain)?;
        if let Some((size, when)) = still_full.filter(|_| !full.is_empty()) {
            let in_use = etcd.status().await.map_err(plain)?.db_size_in_use;
            if in_use > size - size / 20 && when.elapsed() < FULL_RETRY {
                continue;
            }
        }
        // In turn, because a member serves nothing while it rewrites its file. The leader goes last.
        let order = DefragmentOrder { always: !full.is_empty() };
        let serving = curator.survey(&open).await.members;
        // With one member down, the pause of another may cost the quorum. Only a full etcd is worse.
        if full.is_empty() && records.curators().iter().any(|entry| !serving.contains(&entry.id)) {
            continue;
        }
        for entry in
            records.curators().iter().filter(|entry| entry.id != curator.id && serving.contains(&entry.id))
        {
            let ask =
                async { anyhow::Ok(curator.peer(entry).await?.defragment(order).await.map_err(plain)?) };
            // What has stopped one member could stop the next.
            timeout(FILE_LIMIT, ask)
                .await
                .unwrap_or_else(|late| Err(late.into()))
                .with_context(|| format!("cannot defragment {}", entry.id))?;
        }
        defragment(etcd, order).await.map_err(plain)?;
        for member in &full {
            etcd.clear_full(*member).await.map_err(plain)?;
        }
        if !full.is_empty() {
            let size = etcd.status().await.map_err(plain)?.db_size;
            still_full = (size > status.db_size - status.db_size / 10).then(|| (size, Instant::now()));
            match still_full {
                Some(_) => log::error!(
                    "etcd is full of live data, {}; delete objects in Kubernetes, or give the members larger disks",
                    ByteSize(size.unsigned_abs())
                ),
                None => log::warn!("etcd was full; its history is dropped, and it takes writes again"),
            }
        }
    }
}

pub async fn defragment(etcd: &Etcd, order: DefragmentOrder) -> Result<(), Status> {
    let status = etcd.status().await?;
    if order.always || status.db_size > WORTH_DEFRAGMENTING.max(2 * status.db_size_in_use) {
        let space = rustix::fs::statvfs(ETCD_FOLDER).map_err(std::io::Error::from)?;
        check_room(status.db_size_in_use.unsigned_abs(), space.f_bavail * space.f_frsize)?;
        etcd.defragment().await?;
        log::info!("defragmented etcd's file of {} bytes", status.db_size);
    }
    Ok(())
}

/// Etcd writes its live data to a new file, and panics if that does not fit.
fn check_room(in_use: u64, free: u64) -> Result<(), Status> {
    let needed = in_use + in_use / 8 + SPARE_ROOM;
    if free >= needed {
        return Ok(());
    }
    let (needed, free) = (ByteSize(needed), ByteSize(free));
    Err(Status::resource_exhausted(format!(
        "defragmenting etcd needs {needed}, and its disk has {free} free; make room"
    )))
}

#[test]
fn etcd_is_defragmented_only_with_room_for_a_second_copy() {
    assert!(check_room(1 << 30, 1 << 30).unwrap_err().message().contains("make room"));
    assert!(check_room(1 << 30, 2 << 30).is_ok());
}
