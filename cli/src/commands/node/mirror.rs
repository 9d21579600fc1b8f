//! `ashlar node mirror`: a second disk for the system, or for a data disk.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use ashlar_api::v1;
use ashlar_client::Session;
use ashlar_client::call::if_known;
use ashlar_formats::storage::{MirrorState, MirrorStatus};
use clap::Subcommand;

use super::terminal;
use crate::commands::Context;
use crate::commands::target::Target;

const POLL: Duration = Duration::from_secs(2);
const UNKNOWN: &str =
    "the node's version knows no mirrors, so nothing was changed; update it with `ashlar node update`";

#[derive(Subcommand)]
pub enum Mirror {
    /// Make a blank disk the second half of a mirror, and wait until it is filled
    Add {
        /// Its serial, WWN or name, as `ashlar node disks` shows them
        #[arg(value_name = "DISK")]
        device: String,
        /// Mirror this data disk, instead of the system disk
        #[arg(long, value_name = "NAME")]
        disk: Option<String>,
        /// Erase what the disk holds. It must be named by its serial or WWN
        #[arg(long)]
        wipe: bool,
        /// Return once the copy has begun
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Of two halves that have each run alone, keep one and overwrite the other
    Keep {
        /// The serial, WWN or name of the disk to keep
        #[arg(value_name = "DISK")]
        device: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Read and compare both disks now, as the node does every month
    Scrub {
        /// A data disk, instead of the system disk
        #[arg(long, value_name = "NAME")]
        disk: Option<String>,
        #[command(flatten)]
        target: Target,
    },
}

impl Mirror {
    pub async fn run(self, context: &Context) -> Result<()> {
        let done = match self {
            Self::Add { device, disk, wipe, no_wait, target } => {
                let mut node = target.open(context).await?;
                let request = v1::AddMirrorDiskRequest { device, disk: disk.clone(), wipe };
                let added = if_known(node.client.add_mirror_disk(request)).await?.context(UNKNOWN)?;
                if no_wait || added.needs_reboot {
                    return terminal::done(context, &added.message);
                }
                terminal::note(&format!("{} The node goes on if you interrupt this.", added.message));
                format!("The mirror is {}.", until_synced(&mut node, disk.as_deref()).await?)
            }
            Self::Keep { device, yes, target } => {
                if !yes {
                    let harm = format!("this gives up whatever was written to the mirror without {device}");
                    match terminal::ask(&format!("{harm}. To go on, type \"yes\":"))?.as_deref() {
                        Some("yes") => {}
                        Some(_) => bail!("nothing was changed"),
                        None => bail!("{harm}; give --yes if that is meant"),
                    }
                }
                let mut node = target.open(context).await?.client;
                if_known(node.keep_mirror_disk(v1::KeepMirrorDiskRequest { device }))
                    .await?
                    .context(UNKNOWN)?
                    .message
            }
            Self::Scrub { disk, target } => {
                let mut node = target.open(context).await?.client;
                if_known(node.scrub_mirror(v1::ScrubMirrorRequest { disk })).await?.context(UNKNOWN)?.message
            }
        };
        terminal::done(context, &done)
    }
}

async fn until_synced(node: &mut Session, volume: Option<&str>) -> Result<MirrorStatus> {
    let mut shown = None;
    loop {
        let status =
            node.full_status().await.context("the copy goes on, and `ashlar node status` shows it")?;
        let mirror = status.storage.mirror_of(volume).context("the node no longer has that mirror")?;
        match mirror.state {
            MirrorState::Synced => return Ok(mirror.clone()),
            MirrorState::Degraded => {
                bail!("the mirror is degraded: {}", mirror.cause.as_deref().unwrap_or_default())
            }
            MirrorState::Syncing if mirror.percent > shown => {
                shown = mirror.percent;
                terminal::note(&format!("syncing, {}%", shown.unwrap_or(0)));
            }
            MirrorState::Syncing => {}
        }
        tokio::time::sleep(POLL).await;
    }
}
