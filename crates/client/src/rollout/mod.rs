//! A rolling update: takes a cluster's nodes through an update, a few at a time.
//!
//! It keeps no state. Each node says how far it is, so running it again takes up where it was stopped.
//! [`Rollout::update_node`] is the sequence for one node.

mod lease;
mod plan;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ashlar_api::skew::check_skew;
use ashlar_api::v1::node_change::Change as NodeRequest;
use ashlar_api::v1::{Disruption, NodeEntry, NodeRecord, NodeState};
use ashlar_formats::impact::{self, Change, Effect, Impact};
use ashlar_formats::status::Status;
use ashlar_formats::text::printable;
use ashlar_formats::units::{ByteSize, Span};
use ashlar_formats::update::{Header, Outcome};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use self::plan::batches;
use crate::pins::Certainty;
use crate::update::{Offer, require_kept};
use crate::{Cluster, Operator, Selector, Session, open_node};

pub struct Options {
    /// How many nodes may be down at once. Consensus members always go one at a time.
    pub max_unavailable: usize,
    pub selector: Option<Selector>,
    pub drain_timeout: Span,
    /// Reboot a consensus member even if the cluster has no quorum meanwhile.
    pub allow_outage: bool,
}

pub struct Rollout {
    operator: Operator,
    cluster: Cluster,
    offer: Offer,
    header: Header,
    options: Options,
    nodes: Vec<NodeEntry>,
    /// The nodes that hold the version, and have not been told to reboot into it.
    staged: RefCell<BTreeSet<String>>,
}

pub struct Summary {
    /// How many nodes run the version.
    pub updated: usize,
    /// The ids of those that were passed over, because they did not answer.
    pub unreachable: Vec<String>,
}

/// Where a node is with the version.
enum Progress {
    Running,
    /// It is staged or on trial, as the attempt with this number.
    Attempt(u64),
}

impl Rollout {
    /// Chooses the nodes, and refuses an update that the cluster as a whole could not take. Changes nothing.
    pub async fn plan(
        operator: &Operator,
        mut cluster: Cluster,
        offer: Offer,
        options: Options,
    ) -> Result<Self> {
        let header = offer.header()?;
        let mut nodes = cluster.nodes().await?;
        nodes.retain(|node| node.record.as_ref().is_some_and(|record| record.state() == NodeState::Up));
        let all: Vec<_> = nodes.iter().flat_map(|node| node.record.clone()).collect();
        let is_chosen = |node: &NodeRecord| {
            node.report.as_ref().is_some_and(|report| report.image == header.name)
                && options.selector.as_ref().is_none_or(|selector| selector.matches(&node.labels))
        };
        nodes.retain(|node| node.record.as_ref().is_some_and(is_chosen));
        let name = printable(&header.name);
        ensure!(
            !nodes.is_empty(),
            "no node that is chosen runs the image {name:?}; see `ashlar cluster nodes`"
        );
        check_skew(&all, is_chosen, header.kubernetes.as_deref().unwrap_or_default())
            .map_err(anyhow::Error::msg)?;
        let voters: Vec<_> =
            all.iter().filter(|node| node.seat.as_ref().is_some_and(|seat| seat.voter)).collect();
        if !options.allow_outage && voters.len() < 3 && voters.into_iter().any(is_chosen) {
            bail!(
                "with fewer than three consensus members, the cluster stops while one reboots; add members, or give --allow-outage"
            );
        }
        let operator = operator.without_fingerprint();
        Ok(Self { operator, cluster, offer, header, options, nodes, staged: RefCell::default() })
    }

    pub fn version(&self) -> &str {
        &self.header.version
    }

    /// The nodes whose next boot would try the version, if [`Self::run`] has failed or was dropped.
    pub fn left_staged(&self) -> BTreeSet<String> {
        self.staged.borrow().clone()
    }

    /// What the update would do, by the cluster's records. A real run asks about quorum as each member's turn
    /// comes; a `dry_run` asks now.
    pub async fn assess(&self, dry_run: bool) -> Result<Impact> {
        let (mut cluster, mut effects) = (self.cluster.clone(), Vec::new());
        for node in self.nodes.iter().flat_map(|node| &node.record) {
            let status = Status { roles: node.roles.clone(), ..Status::default() };
            let change = impact::Update {
                status: &status,
                owners: &[],
                offers: self.header.offers.as_ref(),
                etcd: impact::Etcd::Version(node.report.as_ref().and_then(|report| report.etcd.as_deref())),
                accept_unhealthy: &BTreeSet::new(),
            };
            let named = |effect: Effect| Effect { what: format!("{}: {}", node.id, effect.what), ..effect };
            effects.extend(impact::assess(&Change::Update(change)).effects.into_iter().map(named));
            if node.seat.is_some() && dry_run {
                let allow_outage = self.options.allow_outage;
                let request = Disruption { node: node.id.clone(), allow_outage, release: false, dry_run };
                let answer = lease::ask(&mut cluster, &request).await?;
                effects.extend(Impact::from(answer.impact.unwrap_or_default()).effects);
            }
        }
        Ok(Impact { effects })
    }

    /// Updates the nodes batch by batch, and stops after the first batch in which one fails.
    pub async fn run(&self) -> Result<Summary> {
        let (reachable, unreachable) = self.find_reachable().await;
        let (count, mut updated) = (reachable.len(), 0);
        for batch in batches(reachable, self.options.max_unavailable) {
            let updates =
                (updated + 1..).zip(&batch).map(|(n, node)| self.update_node(node, format!("[{n}/{count}]")));
            let results = join_all(updates).await;
            for (node, result) in batch.iter().zip(results) {
                result
                    .with_context(|| format!("stopped at {}, after {updated} of {count} nodes", node.id))?;
                updated += 1;
            }
        }
        Ok(Summary { updated, unreachable })
    }

    /// Stage, drain, take the lease, reboot, wait for the verdict, uncordon.
    async fn update_node(&self, node: &NodeRecord, position: String) -> Result<()> {
        let hostname = node.report.as_ref().map_or("", |report| &report.hostname);
        let say = |what: &str| self.operator.note(&format!("{position} {} ({hostname}): {what}", node.id));
        let mut cluster = self.cluster.clone();

        let mut verdict = Ok(());
        if let Progress::Attempt(number) = self.stage(node, &say).await? {
            if self.staged.borrow().contains(&node.id)
                && let Err(error) = self.drain_and_take_lease(&mut cluster, node).await
            {
                self.undo(&mut cluster, &node.id).await;
                return Err(error);
            }
            let trial = self.reboot_and_wait(&node.id, number, &say);
            let outcome = match node.seat {
                Some(_) => lease::hold_during(&mut cluster, &node.id, trial).await?,
                None => trial.await?,
            };
            let cure = "the same file would fail again, so fix the image, or the node";
            verdict = require_kept(&self.operator, &outcome).map_err(|error| anyhow!("{error:#}; {cure}"));
        }
        // After a rollback too: the node is back on its old version, and fit for work.
        cluster.change(&node.id, NodeRequest::Drain(false)).await?;
        verdict?;
        say(&format!("runs version {}", self.header.version));
        Ok(())
    }

    /// Sends the update, unless the node runs that version already.
    async fn stage(&self, node: &NodeRecord, say: &impl Fn(&str)) -> Result<Progress> {
        let mut session = self.open(&node.id).await?;
        let status = session.full_status().await?;
        let has_booted_it = status.boot.root_hash == self.header.root.hash.to_string();
        if has_booted_it && status.update.on_trial.is_some() {
            return Ok(status.update.number.map_or(Progress::Running, Progress::Attempt));
        }
        self.offer.assess(&session, &status, &self.header).check()?;
        let result = self.offer.send(&session, false, &|_| {}).await?;
        if let Some(number) = result.number {
            self.staged.borrow_mut().insert(node.id.clone());
            say(&format!("sent {}, and staged", ByteSize(result.fetched)));
            return Ok(Progress::Attempt(number));
        }
        if status.update.staged.is_some() {
            self.offer.terms.unstage(&mut session).await?;
            say("dropped the version that was staged");
        }
        Ok(Progress::Running)
    }

    async fn drain_and_take_lease(&self, cluster: &mut Cluster, node: &NodeRecord) -> Result<()> {
        self.drain(cluster, &node.id).await?;
        if node.seat.is_some() {
            let turn = self.offer.terms.longest_wait();
            lease::take(&self.operator, cluster, &node.id, self.options.allow_outage, turn).await?;
        }
        Ok(())
    }

    async fn drain(&self, cluster: &mut Cluster, id: &str) -> Result<()> {
        cluster.change(id, NodeRequest::Drain(true)).await?;
        let limit = self.options.drain_timeout;
        let deadline = Instant::now() + limit.0;
        loop {
            let record = cluster.node(id).await?.record.unwrap_or_default();
            if record.drain.is_none_or(|drain| drain.done) {
                return Ok(());
            }
            let why = match record.drain_waits_for.as_str() {
                "" => "no controller is at work",
                why => why,
            };
            ensure!(Instant::now() < deadline, "it is not drained after {limit}: {}", printable(why));
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Unstages and uncordons a node that could not be taken down, as far as it can. Otherwise its next reboot
    /// would be an update that no one watches.
    async fn undo(&self, cluster: &mut Cluster, id: &str) {
        let unstage = async { self.offer.terms.unstage(&mut self.open(id).await?).await };
        if unstage.await.is_ok() {
            self.staged.borrow_mut().remove(id);
        }
        let _ = cluster.change(id, NodeRequest::Drain(false)).await;
    }

    async fn reboot_and_wait(&self, id: &str, number: u64, say: &impl Fn(&str)) -> Result<Outcome> {
        let mut session = self.open(id).await?;
        // It may have rebooted by itself meanwhile.
        if session.full_status().await?.update.staged.is_some() {
            say("rebooting");
            session.reboot().await?;
        }
        self.staged.borrow_mut().remove(id);
        self.offer.terms.outcome(&self.operator, id, number).await
    }

    /// The nodes that answer, and the ids of the others. A curator that has just started has not heard from
    /// everyone, so a node that it takes for dead is asked itself.
    async fn find_reachable(&self) -> (Vec<NodeEntry>, Vec<String>) {
        let id_of = |node: &NodeEntry| node.record.as_ref().map(|node| node.id.clone()).unwrap_or_default();
        let answers = async |node: &NodeEntry| node.healthy || self.open(&id_of(node)).await.is_ok();
        let (mut reachable, mut unreachable) = (Vec::new(), Vec::new());
        for (node, has_answered) in self.nodes.iter().zip(join_all(self.nodes.iter().map(answers)).await) {
            if has_answered { reachable.push(node.clone()) } else { unreachable.push(id_of(node)) }
        }
        (reachable, unreachable)
    }

    async fn open(&self, id: &str) -> Result<Session> {
        open_node(&self.operator, id, Certainty::Pinned).await
    }
}
