//! `ashlar cluster role remove`, `decommission` and `delete`: the changes that take something from a cluster.

use anyhow::{Context as _, Result, ensure};
use ashlar_api::v1::node_change::Change as NodeRequest;
use ashlar_api::v1::{Names, NodeChange, NodeRecord, Nothing};
use ashlar_client::Cluster;

use super::Context;
use crate::commands::node::impact::DryRun;
use crate::commands::node::terminal::{self, ask};

#[derive(clap::Args)]
struct Volumes {
    /// Let a Kubernetes worker go though it holds these local volumes. Name each by its claim
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',')]
    give_up_volumes: Vec<String>,
}

#[derive(clap::Args)]
pub struct RemoveRoles {
    node: String,
    #[arg(required = true, value_name = "ROLE", value_delimiter = ',')]
    names: Vec<String>,
    #[command(flatten)]
    volumes: Volumes,
    #[command(flatten)]
    dry_run: DryRun,
}

#[derive(clap::Args)]
pub struct Decommission {
    node: String,
    /// Erase its data disks too
    #[arg(long)]
    disks: bool,
    /// Leave its data disks as they are
    #[arg(long, conflicts_with = "disks")]
    keep_disks: bool,
    /// Do not ask
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    volumes: Volumes,
    #[command(flatten)]
    dry_run: DryRun,
}

#[derive(clap::Args)]
pub struct Delete {
    node: String,
    /// Even a node that is running. It stops its roles, and keeps its data
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    volumes: Volumes,
    #[command(flatten)]
    dry_run: DryRun,
}

/// Shows what `change` would do to the node `name`. Gives that node and the change, if it is to be made.
async fn review(
    context: &Context,
    cluster: &mut Cluster,
    name: &str,
    change: NodeChange,
    dry_run: DryRun,
) -> Result<Option<(NodeRecord, NodeChange)>> {
    let node = cluster.node(name).await?.record.unwrap_or_default();
    let change = NodeChange { node: node.id.clone(), ..change };
    let goes_on = match cluster
        .call_if_known(async |mut client| client.assess_node_change(change.clone()).await)
        .await?
    {
        Some(impact) => dry_run.review(context, &impact.into())?,
        None => {
            let is_plain = !dry_run.dry_run && change.wipe_disks != Some(true);
            ensure!(is_plain, "the cluster's version has neither --dry-run nor --disks; update it first");
            true
        }
    };
    Ok(goes_on.then_some((node, change)))
}

impl RemoveRoles {
    pub async fn run(self, context: &Context, mut cluster: Cluster) -> Result<()> {
        let change = NodeChange {
            change: Some(NodeRequest::RemoveRoles(Names { names: self.names })),
            give_up_volumes: self.volumes.give_up_volumes,
            ..NodeChange::default()
        };
        let Some((_, change)) = review(context, &mut cluster, &self.node, change, self.dry_run).await? else {
            return Ok(());
        };
        terminal::done(context, &cluster.send(change).await?)
    }
}

impl Decommission {
    pub async fn run(self, context: &Context, mut cluster: Cluster) -> Result<()> {
        let wipe_disks = (self.disks || self.keep_disks).then_some(self.disks);
        let change = NodeChange {
            change: Some(NodeRequest::Decommission(Nothing {})),
            wipe_disks,
            give_up_volumes: self.volumes.give_up_volumes,
            ..NodeChange::default()
        };
        let Some((node, change)) = review(context, &mut cluster, &self.node, change, self.dry_run).await?
        else {
            return Ok(());
        };
        if !self.yes {
            let report = node.report.unwrap_or_default();
            let question = format!(
                "This wipes {} ({}, at {}). Type \"yes\" to go on:",
                node.id, report.hostname, report.address
            );
            let answer = ask(&question)?.context("this destroys the node's data; give --yes to confirm")?;
            ensure!(answer == "yes", "nothing was changed");
        }
        let done = cluster.send(change).await?;
        terminal::done(context, &format!("{done}; delete it once `ashlar cluster nodes` shows it as wiped"))
    }
}

impl Delete {
    pub async fn run(self, context: &Context, mut cluster: Cluster) -> Result<()> {
        let change = NodeChange {
            change: Some(NodeRequest::Delete(Nothing {})),
            force: self.force,
            give_up_volumes: self.volumes.give_up_volumes,
            ..NodeChange::default()
        };
        let Some((_, change)) = review(context, &mut cluster, &self.node, change, self.dry_run).await? else {
            return Ok(());
        };
        terminal::done(context, &cluster.send(change).await?)
    }
}
