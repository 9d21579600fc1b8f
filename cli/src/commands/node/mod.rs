//! `ashlar node`: operates one node through its API.
//!
//! Whatever a node sends is shown through `printable`, so that it cannot act on the operator's terminal.

mod apply;
mod backup;
mod certificate;
mod core_dump;
mod debug;
mod identity;
pub(super) mod impact;
mod logs;
mod many;
mod mirror;
pub(super) mod output;
pub(super) mod revoke;
pub(super) mod secret;
pub(super) mod sign;
mod status;
mod storage;
mod support;
mod tables;
pub(super) mod terminal;
pub(super) mod update;

use std::process::ExitCode;

use anyhow::Result;
use ashlar_api::v1;
use ashlar_client::call::promptly;
use clap::Subcommand;

use self::many::Targets;
pub(crate) use self::sign::sign_config;
use super::Context;
use crate::commands::target::Target;

#[derive(Subcommand)]
pub enum Command {
    /// Operate a running node
    #[command(subcommand)]
    Node(Box<Action>),
}

#[derive(Subcommand)]
pub enum Action {
    /// Show the version, boot, storage, links, roles and services
    Status(Targets),
    /// Print the log of services, init and the kernel
    Logs(logs::Logs),
    /// List the processes, the busiest first
    Top(Target),
    /// List the TCP and UDP sockets, and whose they are
    Sockets(Target),
    /// Print the node config that is in force
    Config(Target),
    /// Run a command on the node, or as one of its services. Needs the debug layer
    Exec(debug::Exec),
    /// Copy a file or folder from or to the node. Needs the debug layer
    Cp(debug::Copy),
    /// Reach a port of the node from this machine. Needs the debug layer
    PortForward(debug::PortForward),
    /// Capture packets, for Wireshark or tcpdump. Needs the debug layer
    Pcap(debug::Pcap),
    /// Save a service's folder, encrypted to the recovery key. The service is stopped meanwhile
    Backup(backup::Backup),
    /// Put a service's backup on this node
    Restore(backup::Restore),
    /// Stop a service and start it again, or run a scheduled one now
    Restart {
        service: String,
        #[command(flatten)]
        target: Target,
    },
    /// Set, list or remove the secrets that services are given
    #[command(subcommand)]
    Secret(secret::Secret),
    /// Fetch the last core dump of a service
    CoreDump(core_dump::CoreDump),
    /// List the disks, with what a node config can choose them by
    Disks(Target),
    /// Mirror the system disk or a data disk, or replace a mirror's dead half
    #[command(subcommand)]
    Mirror(mirror::Mirror),
    /// Answer the question that an installer shows in its status
    Answer {
        /// What you would type on its console, such as "sdb", "wipe sdb", "boot sdb" or "yes"
        #[arg(required = true)]
        answer: Vec<String>,
        #[command(flatten)]
        target: Target,
    },
    /// Stop the services and reboot
    Reboot(Target),
    /// Stop the services and power off
    Poweroff(Target),
    /// Write a new version to the inactive slot, reboot, and wait until the node keeps it or rolls back
    Update(update::Update),
    /// Roll back to the previous version, and wait for the result
    Rollback(update::Rollback),
    /// Change the node config, without a reboot. A change that cuts you off is undone after three minutes
    Apply(apply::Apply),
    /// Open a locked volume with its recovery key, and reseal it
    Unlock(storage::Unlock),
    /// Prepare for a change of firmware, dbx or keys, or move to a new policy key
    Reseal(storage::Reseal),
    /// Print the recovery key of an encrypted volume
    RecoveryKey(storage::ShowKey),
    /// Repair a damaged file system. Damaged files may be lost
    Repair(storage::Repair),
    /// Say whether a disk that is in another machine than before was moved or cloned
    Identity(identity::Identity),
    /// Destroy the node's keys and everything in /var
    Reset(storage::Reset),
    /// Write one archive of status, config and logs, with no keys in it
    Support(support::Support),
    /// Check and sign a node config, for an ESP, fw_cfg or a NoCloud volume
    Sign(sign::Sign),
    /// Issue a certificate that lets someone else operate this project's nodes
    Certificate(certificate::Certificate),
    /// Take back the certificates of a name, for good
    Revoke {
        #[command(flatten)]
        revoke: revoke::Revoke,
        #[command(flatten)]
        targets: Targets,
    },
}

pub fn run(context: &Context, Command::Node(action): Command) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match runtime.block_on(act(context, *action)) {
        Err(error) if error.is::<terminal::ReaderGone>() => Ok(ExitCode::SUCCESS),
        ended => ended,
    }
}

async fn act(context: &Context, action: Action) -> Result<ExitCode> {
    let done = match action {
        Action::Exec(exec) => return Ok(exec.run(context).await),
        Action::Cp(copy) => copy.run(context).await,
        Action::PortForward(forward) => forward.run(context).await,
        Action::Pcap(pcap) => pcap.run(context).await,
        Action::Top(target) => tables::top(context, &target).await,
        Action::Sockets(target) => tables::sockets(context, &target).await,
        Action::Config(target) => tables::config(context, &target).await,
        Action::Backup(backup) => backup.run(context).await,
        Action::Restore(restore) => restore.run(context).await,
        Action::Revoke { revoke, targets } => revoke.on_nodes(context, &targets).await,
        Action::Status(target) => status::show(context, &target).await,
        Action::Logs(logs) => logs.run(context).await,
        Action::Restart { service, target } => {
            let mut node = target.open(context).await?.client;
            let done = promptly(node.restart_service(v1::RestartServiceRequest { service })).await?;
            terminal::done(context, &done.message)
        }
        Action::Secret(secret) => secret.run(context).await,
        Action::CoreDump(dump) => dump.run(context).await,
        Action::Disks(target) => storage::list_disks(context, &target).await,
        Action::Mirror(mirror) => mirror.run(context).await,
        Action::Answer { answer, target } => {
            let mut node = target.open(context).await?.client;
            let request = v1::AnswerInstallerRequest { answer: answer.join(" ") };
            terminal::done(context, &promptly(node.answer_installer(request)).await?.message)
        }
        Action::Reboot(target) => shut_down(context, &target, v1::Power::Reboot).await,
        Action::Poweroff(target) => shut_down(context, &target, v1::Power::Off).await,
        Action::Apply(apply) => apply.run(context).await,
        Action::Unlock(unlock) => unlock.run(context).await,
        Action::Update(update) => update.run(context).await,
        Action::Rollback(rollback) => rollback.run(context).await,
        Action::Reseal(reseal) => reseal.run(context).await,
        Action::RecoveryKey(show) => show.run(context).await,
        Action::Repair(repair) => repair.run(context).await,
        Action::Identity(identity) => identity.run(context).await,
        Action::Reset(reset) => reset.run(context).await,
        Action::Support(support) => support.run(context).await,
        Action::Sign(sign) => sign.run(context),
        Action::Certificate(certificate) => certificate.run(context),
    };
    done.map(|()| ExitCode::SUCCESS)
}

async fn shut_down(context: &Context, target: &Target, then: v1::Power) -> Result<()> {
    let mut node = target.open(context).await?.client;
    let done = promptly(node.shut_down(v1::ShutDownRequest { then: then.into() })).await?;
    terminal::done(context, &done.message)
}
