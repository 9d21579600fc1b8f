//! `ashlar cluster update`: takes the nodes through an update, a few at a time.
//!
//! It keeps no state. Each node says how far it is, so running it again takes up where it was stopped.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use ashlar_api::v1::node_change::Change as Wish;
use ashlar_api::v1::{NodeEntry, NodeRecord, NodeState};
use ashlar_formats::text::{counted, printable};
use ashlar_formats::units::{ByteSize, Span};
use ashlar_formats::update::{Header, read_header, read_range};
use ashlar_image_builder::progress::Silent;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Context;
use super::contact::{Cluster, Reach};
use super::rollout::{batches, check_skew, keeps_quorum};
use super::selector::Selector;
use crate::commands::node::session::{Session, Target};
use crate::commands::node::terminal::{self, note};
use crate::commands::node::update::{Offer, reboot, require_kept, status};

const QUORUM_WAIT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Update {
    #[command(flatten)]
    offer: Offer,
    /// How many nodes may be down at once. Consensus members always go one at a time
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    max_unavailable: u16,
    /// Only the nodes whose labels match, as for `ashlar cluster nodes`
    #[arg(long, short = 'l', value_name = "SELECTOR")]
    selector: Option<Selector>,
    /// How long a worker's pods may take to move
    #[arg(long, default_value = "10m", value_name = "TIME")]
    drain_timeout: Span,
    /// Reboot a consensus member even if the cluster has no quorum meanwhile, as with fewer than three
    #[arg(long)]
    allow_outage: bool,
}

struct Run<'a> {
    update: &'a Update,
    context: &'a Context,
    reach: &'a Reach,
    header: Header,
}

impl Run<'_> {
    async fn drain(&self, cluster: &mut Cluster, id: &str) -> Result<()> {
        cluster.change(id, Wish::Drain(true)).await?;
        let deadline = Instant::now() + self.update.drain_timeout.0;
        loop {
            let record = cluster.node(id).await?.record.unwrap_or_default();
            if record.drain.is_none_or(|drain| drain.done) {
                return Ok(());
            }
            let why = Some(&*record.drain_waits_for)
                .filter(|why| !why.is_empty())
                .unwrap_or("no controller is at work");
            ensure!(
                Instant::now() < deadline,
                "it is not drained after {}: {}",
                self.update.drain_timeout,
                printable(why)
            );
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn wait_for_quorum(&self, cluster: &mut Cluster, id: &str) -> Result<()> {
        let deadline = Instant::now() + QUORUM_WAIT;
        while !self.update.allow_outage && !keeps_quorum(&cluster.nodes().await?, id) {
            ensure!(
                Instant::now() < deadline,
                "the cluster would lose its quorum; mend the other consensus members first"
            );
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    async fn one(&self, node: &NodeRecord, place: String) -> Result<()> {
        let (id, offer) = (&node.id, &self.update.offer);
        let hostname = node.report.as_ref().map_or("", |report| &report.hostname);
        let say = |what: &str| note(&printable(&format!("{place} {id} ({hostname}): {what}")));
        let target = Target { node: id.clone(), trust: self.reach.trust.clone() };
        let mut cluster = Cluster::open(self.context, self.reach).await?;
        let mut session = Session::open(self.context, &target).await?;
        let now = status(&mut session).await?;
        let is_it = now.boot.root_hash == self.header.root.hash.to_string();
        let attempt = if is_it && now.update.on_trial.is_some() {
            now.update.number
        } else {
            let result = offer.send(&session, &Silent).await?;
            if result.number.is_some() {
                say(&format!("sent {}", ByteSize(result.fetched)));
                let ready = async {
                    self.drain(&mut cluster, id).await.and(self.wait_for_quorum(&mut cluster, id).await)
                };
                if let Err(error) = ready.await {
                    // Or its next reboot would be an update that no one watches.
                    offer.terms.roll_back(&session).await?;
                    cluster.change(id, Wish::Drain(false)).await?;
                    return Err(error);
                }
                say("rebooting");
                reboot(&mut session).await?;
            }
            result.number
        };
        let mut verdict = Ok(());
        if let Some(number) = attempt {
            verdict = require_kept(
                &offer.terms.outcome(number, async || Session::open(self.context, &target).await).await?,
            );
        }
        cluster.change(id, Wish::Drain(false)).await?;
        verdict.inspect(|()| say(&format!("runs version {}", self.header.version)))
    }
}

impl Update {
    pub async fn run(self, context: &Context, reach: &Reach) -> Result<()> {
        ensure!(
            !self.offer.is_url(),
            "a cluster's update is planned from the file; download it, and name that"
        );
        let (file, size) = self.offer.open()?;
        let read = read_header(size, |range| read_range(&file, range))
            .with_context(|| format!("cannot use {}", self.offer.file))?;
        // Only for planning. Each node checks the signature.
        let header: Header = read.0.claimed()?;

        let mut all = Cluster::open(context, reach).await?.nodes().await?;
        all.retain(|node| node.record.as_ref().is_some_and(|record| record.state() == NodeState::Up));
        let is_chosen = |node: &NodeRecord| {
            node.report.as_ref().is_some_and(|report| report.image == header.name)
                && self.selector.as_ref().is_none_or(|selector| selector.matches(&node.labels))
        };
        let records: Vec<_> = all.iter().flat_map(|node| node.record.clone()).collect();
        let chosen: Vec<NodeEntry> =
            all.into_iter().filter(|node| node.record.as_ref().is_some_and(is_chosen)).collect();
        let (count, name) = (chosen.len(), printable(&header.name).into_owned());
        ensure!(count > 0, "no node that is chosen runs the image {name:?}; see `ashlar cluster nodes`");
        check_skew(&records, is_chosen, header.kubernetes.as_deref().unwrap_or_default())?;
        let is_voter = |node: &&NodeRecord| node.seat.as_ref().is_some_and(|seat| seat.voter);
        if !self.allow_outage
            && records.iter().filter(is_voter).count() < 3
            && records.iter().filter(is_voter).any(is_chosen)
        {
            bail!(
                "with fewer than three consensus members, the cluster stops while one reboots; add members, or give --allow-outage"
            );
        }

        let (run, mut done) = (Run { update: &self, context, reach, header: header.clone() }, 0);
        for batch in batches(chosen, self.max_unavailable.into()) {
            let results =
                join_all((done + 1..).zip(&batch).map(|(n, node)| run.one(node, format!("[{n}/{count}]"))))
                    .await;
            for (node, result) in batch.iter().zip(results) {
                result.with_context(|| {
                    format!("stopped at {}, after {done} of {count} nodes; run this again to go on", node.id)
                })?;
                done += 1;
            }
        }
        terminal::done(
            context,
            &format!("version {} runs on {}", printable(&header.version), counted(count, "node")),
        )
    }
}
