//! `ashlar cluster`: operates a cluster through its curators.

mod backup;
mod bundles;
mod config;
mod departure;
mod documents;
mod enrol;
mod kubeconfig;
mod local;
mod restore;
mod secret;
mod show;
mod update;

use std::process::ExitCode;

use anyhow::{Context as _, Result};
use ashlar_api::v1::node_change::Change as NodeRequest;
use ashlar_api::v1::{Labels, Names};
use ashlar_client::cluster::locate;
use ashlar_client::known::Known;
use clap::Subcommand;

use super::Context;
use super::node::terminal;
use crate::commands::target::Reach;

#[derive(Subcommand)]
pub enum Command {
    /// Bootstrap, grow and operate a cluster
    Cluster(Box<Call>),
}

#[derive(clap::Args)]
pub struct Call {
    #[command(flatten)]
    reach: Reach,
    #[command(subcommand)]
    action: Action,
}

/// A NODE is an id, a unique start of one, a host name, or the name of one of your VMs.
#[derive(Subcommand)]
enum Action {
    /// Make or start a cluster of VMs on this machine, and return when all its nodes are up
    Up(local::Up),
    /// Delete that cluster's VMs
    Down(local::Down),
    /// Write the node config that bootstraps a cluster
    Bootstrap(enrol::Output),
    /// Make a ticket and write the node config that joins with it; or list or revoke tickets
    Ticket(enrol::Ticket),
    /// List the nodes
    Nodes(show::Nodes),
    /// Show all that the cluster knows of one node
    Describe { node: String },
    /// Let a new node in
    Approve {
        node: String,
        /// The fingerprint on that node's console. Without it, it is shown, and a terminal is asked
        #[arg(long = "key", value_name = "FINGERPRINT")]
        key: Option<ashlar_api::Fingerprint>,
    },
    /// Change what a node runs
    #[command(subcommand)]
    Role(Role),
    /// Change a node's labels
    #[command(subcommand)]
    Label(Label),
    /// Show or change the cluster's settings
    #[command(subcommand)]
    Config(config::Config),
    /// Set, list or remove the secrets that services are given
    #[command(subcommand)]
    Secret(secret::Secret),
    /// Take back the certificates of a name, on every node of the cluster
    Revoke(super::node::revoke::Revoke),
    /// Print a kubeconfig for an administrator of Kubernetes; or list or revoke them
    Kubeconfig(kubeconfig::Kubeconfig),
    /// Store a bundle of Kubernetes objects, which the cluster then keeps in place
    Apply(bundles::Apply),
    /// List the bundles, and how each stands
    Bundles,
    /// Take the nodes through an update, a few at a time. Run it again to go on after a stop
    Update(update::Update),
    /// Save etcd's data and the cluster's keys, encrypted to the recovery key
    Backup(backup::Backup),
    /// Rebuild a cluster that has lost its quorum for good, from a backup or from one member
    Restore(restore::Restore),
    /// After a restore: tell the nodes that are still unreachable where the curators are
    Rejoin,
    /// Drop a node's roles, and have it destroy its state and power off
    Decommission(departure::Decommission),
    /// Forget a node that is gone, and refuse its key from now on
    Delete(departure::Delete),
    /// Stop remembering a cluster on this machine. The cluster itself is not touched
    Forget,
    /// Show who changed what
    Events {
        /// The last so many
        #[arg(long, short = 'n', default_value_t = 50, value_name = "N")]
        lines: u32,
    },
    /// Tell nodes each other's addresses, after so many have changed that the cluster cannot come together
    Locate {
        /// Where the nodes are now
        #[arg(required = true, value_name = "ADDRESS")]
        addresses: Vec<String>,
    },
}

#[derive(Subcommand)]
enum Role {
    /// Give a node roles
    Add {
        node: String,
        #[arg(required = true, value_name = "ROLE", value_delimiter = ',')]
        names: Vec<String>,
    },
    /// Take roles from a node
    Remove(departure::RemoveRoles),
}

#[derive(Subcommand)]
enum Label {
    /// Set labels on a node
    Set {
        node: String,
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = pair)]
        labels: Vec<(String, String)>,
    },
    /// Take labels from a node
    Remove {
        node: String,
        #[arg(required = true, value_name = "KEY")]
        names: Vec<String>,
    },
}

fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write KEY=VALUE")?;
    Ok((key.trim().into(), value.trim().into()))
}

pub fn run(context: &Context, Command::Cluster(call): Command) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match runtime.block_on(act(context, *call)) {
        Err(error) if !error.is::<terminal::ReaderGone>() => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}

async fn act(context: &Context, Call { reach, action }: Call) -> Result<()> {
    let open = || reach.open(context);
    let (node, request) = match action {
        Action::Revoke(revoke) => return revoke.on_cluster(context, open().await?).await,
        Action::Up(up) => return up.run(context).await,
        Action::Down(down) => return down.run(context),
        Action::Bootstrap(output) => return enrol::bootstrap(context, &output),
        Action::Ticket(ticket) => return ticket.run(context, open().await?).await,
        Action::Nodes(nodes) => return nodes.run(context, open().await?).await,
        Action::Describe { node } => return show::describe(context, &open().await?.node(&node).await?),
        Action::Events { lines } => return show::events(context, open().await?, lines).await,
        Action::Approve { node, key } => return enrol::approve(context, open().await?, &node, key).await,
        Action::Decommission(decommission) => return decommission.run(context, open().await?).await,
        Action::Delete(delete) => return delete.run(context, open().await?).await,
        Action::Role(Role::Remove(remove)) => return remove.run(context, open().await?).await,
        Action::Forget => {
            let known = Known::choose(&context.dir, reach.cluster.as_deref())?;
            return known
                .forget()
                .and_then(|()| terminal::done(context, &format!("forgot the cluster {}", known.name())));
        }
        Action::Locate { addresses } => {
            return terminal::done(context, &locate(&reach.trust.operator(context), &addresses).await?);
        }
        Action::Kubeconfig(kubeconfig) => return kubeconfig.run(context, open().await?).await,
        Action::Apply(apply) => return apply.run(context, &reach).await,
        Action::Update(update) => return update.run(context, &reach).await,
        Action::Backup(backup) => return backup.run(context, open().await?).await,
        Action::Restore(restore) => return restore.run(context, &reach).await,
        Action::Rejoin => {
            return restore::rejoin(context, &reach.trust.operator(context), open().await?).await;
        }
        Action::Secret(secret) => return secret.run(context, open().await?).await,
        Action::Bundles => return bundles::bundles(context, open().await?).await,
        Action::Config(config) => return config.run(context, open().await?).await,
        Action::Role(Role::Add { node, names }) => (node, NodeRequest::AddRoles(Names { names })),

        Action::Label(Label::Set { node, labels }) => {
            (node, NodeRequest::SetLabels(Labels { labels: labels.into_iter().collect() }))
        }
        Action::Label(Label::Remove { node, names }) => (node, NodeRequest::RemoveLabels(Names { names })),
    };
    terminal::done(context, &open().await?.change(&node, request).await?)
}
