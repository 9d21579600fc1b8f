//! The cluster's records in etcd, and a copy in memory that a watch keeps current.
//!
//! Every change also rewrites the head, on the condition that no one else has since the records were read. So
//! changes from all curators form one line, and each was judged against exactly the records before it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_api::prost::Message;
use ashlar_api::tonic::Status;
use ashlar_api::v1::{Event, Head, NodeRecord};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use super::etcd_members::after_restore;
use super::now;
use super::records::{Change, Edit, FORMAT, HEAD, PREFIX, Records};
use super::rules::Ruling;
use crate::etcd::proto::event::EventType;
use crate::etcd::proto::{KeyValue, RangeRequest};
use crate::etcd::{Etcd, key_range, prefix_range};

const EVENTS: &str = "/ashlar/events/";
const KEPT_EVENTS: u64 = 10_000;
const KEPT_REQUESTS: usize = 256;
pub const NO_QUORUM: &str = "this curator has no quorum";
/// How often a curator makes sure that its etcd still has a quorum.
const QUORUM_CHECK: Duration = Duration::from_secs(3);
const CHANGE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Open {
    pub(crate) etcd: Etcd,
    pub records: Arc<Records>,
}

#[derive(Default)]
pub struct Store {
    /// None while etcd cannot be relied on. A curator then serves no one, and its clients go elsewhere.
    pub open: watch::Sender<Option<Open>>,
    /// Changes through one curator wait here instead of colliding in etcd.
    turn: Mutex<()>,
}

pub fn closed() -> Status {
    Status::unavailable(NO_QUORUM)
}

fn event_key(number: u64) -> String {
    format!("{EVENTS}{number:020}")
}

fn take(records: &mut Records, pair: &KeyValue, deleted: bool) -> Result<()> {
    let key = String::from_utf8_lossy(&pair.key);
    records
        .take(&key, (!deleted).then_some(&pair.value), pair.mod_revision)
        .with_context(|| format!("cannot read {key}"))
}

/// Gives the new revision, unless another change came first.
async fn commit(
    etcd: &Etcd,
    records: &Records,
    who: &str,
    request: Option<u64>,
    change: &Change,
) -> Result<Option<i64>, Status> {
    let mut writes: Vec<_> = change.edits.iter().flat_map(Edit::writes).collect();
    let mut events = records.events;
    if let Some(what) = &change.event {
        events += 1;
        writes.push((
            event_key(events),
            Some(Event { number: events, time: now(), who: who.into(), what: what.clone() }.encode_to_vec()),
        ));
        writes.extend(events.checked_sub(KEPT_EVENTS).map(|old| (event_key(old), None)));
    }
    let requests = request.into_iter().chain(records.requests.iter().copied()).take(KEPT_REQUESTS).collect();
    writes.push((HEAD.into(), Some(Head { format: FORMAT, events, requests }.encode_to_vec())));
    etcd.write_if(HEAD, records.revision, writes).await
}

/// The head's revision. A read fails when the leader changes under it, so it is tried until one is elected.
async fn head_revision(etcd: &Etcd) -> Result<i64, Status> {
    let deadline = Instant::now() + etcd.patience;
    loop {
        match etcd.read(key_range(HEAD)).await {
            Ok(found) => return Ok(found.kvs.first().map_or(0, |pair| pair.mod_revision)),
            Err(status) if Instant::now() > deadline => return Err(status),
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

impl Store {
    /// Keeps the records open for as long as `etcd` serves. An empty cluster gets the `seed`, if there is one.
    pub(crate) async fn follow(
        &self,
        etcd: Etcd,
        seed: Option<(&str, Change)>,
        founder: Option<&NodeRecord>,
    ) -> Result<()> {
        struct Closing<'a>(&'a Store);
        impl Drop for Closing<'_> {
            fn drop(&mut self) {
                self.0.open.send_replace(None);
            }
        }
        if let (Some((who, seed)), 0) = (seed, head_revision(&etcd).await?) {
            commit(&etcd, &Records::default(), who, None, &seed).await?;
        }
        let (all, mut records) = (etcd.read(prefix_range(PREFIX)).await?, Records::default());
        all.kvs.iter().try_for_each(|pair| take(&mut records, pair, false))?;
        ensure!(records.revision > 0, "etcd holds no cluster");
        if let Some((founder, change)) = founder.and_then(|it| Some((it, after_restore(&records, it)?))) {
            return Ok(commit(&etcd, &records, &founder.id, None, &change).await.map(drop)?);
        }
        let mut watch = etcd.watch(prefix_range(PREFIX), all.header.unwrap_or_default().revision + 1).await?;
        drop(all);
        let _closing = Closing(self);
        log::info!("serving");
        let copy = async {
            loop {
                crate::set_log_level(records.settings);
                self.open.send_replace(Some(Open { etcd: etcd.clone(), records: Arc::new(records.clone()) }));
                // Etcd never splits a transaction between two messages.
                let batch =
                    watch.message().await?.filter(|batch| !batch.canceled).context("etcd ended the watch")?;
                for event in batch.events {
                    let is_deleted = event.r#type() == EventType::Delete;
                    take(&mut records, &event.kv.unwrap_or_default(), is_deleted)?;
                }
            }
        };
        let check = async {
            loop {
                sleep(QUORUM_CHECK).await;
                self.latest().await.map_err(|status| anyhow::anyhow!("{}", status.message()))?;
            }
        };
        tokio::select! {
            ended = copy => ended,
            ended = check => ended,
        }
    }

    /// The records as last seen, which may be a moment old.
    pub fn current(&self) -> Result<Open, Status> {
        self.open.borrow().clone().ok_or_else(closed)
    }

    async fn reached(&self, revision: i64, limit: Duration) -> Result<Open, Status> {
        let mut open = self.open.subscribe();
        let reached =
            open.wait_for(|open| open.as_ref().is_none_or(|open| open.records.revision >= revision));
        timeout(limit, reached).await.ok().and_then(|open| open.ok()?.clone()).ok_or_else(closed)
    }

    /// The records with every change that any curator has acknowledged.
    pub async fn latest(&self) -> Result<Open, Status> {
        let etcd = self.current()?.etcd;
        self.reached(head_revision(&etcd).await?, etcd.patience).await
    }

    /// Makes the change that `decide` wants, asking it again if the records changed meanwhile.
    pub async fn change(
        &self,
        who: &str,
        decide: impl Fn(&Records) -> Ruling<Change>,
    ) -> Result<Change, Status> {
        self.change_once(who, None, decide).await
    }

    /// The same, but a `request` that has been carried out is not again: a client that never heard the answer
    /// must not undo what others have done since.
    pub async fn change_once(
        &self,
        who: &str,
        request: Option<u64>,
        decide: impl Fn(&Records) -> Ruling<Change>,
    ) -> Result<Change, Status> {
        let decide = |records: &Records| match request.is_some_and(|id| records.requests.contains(&id)) {
            true => Ok(Change::default()),
            false => decide(records),
        };
        let attempts = async {
            // What is refused or changes nothing needs no turn, so it cannot hold up what does.
            if decide(&self.latest().await?.records)?.edits.is_empty() {
                return Ok(Change::default());
            }
            let _turn = self.turn.lock().await;
            let mut open = self.current()?;
            loop {
                let change = decide(&open.records)?;
                if change.edits.is_empty() {
                    return Ok(change);
                }
                if let Some(revision) = commit(&open.etcd, &open.records, who, request, &change).await? {
                    // It is made, whether or not this curator lives to see it.
                    let _ = self.reached(revision, open.etcd.patience).await;
                    change.event.iter().for_each(|what| log::info!("{who}: {what}"));
                    return Ok(change);
                }
                open = self.latest().await?;
            }
        };
        timeout(CHANGE_LIMIT, attempts).await.map_err(|_| Status::unavailable("the cluster is too busy"))?
    }

    pub async fn events(&self, count: u64) -> Result<Vec<Event>, Status> {
        let Open { etcd, records } = self.latest().await?;
        let first = records.events.saturating_sub(count) + 1;
        let found = etcd.read(RangeRequest { key: event_key(first).into(), ..prefix_range(EVENTS) }).await?;
        Ok(found.kvs.iter().filter_map(|pair| Event::decode(&pair.value[..]).ok()).collect())
    }
}
