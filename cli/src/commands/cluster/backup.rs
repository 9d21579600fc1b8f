//! `ashlar cluster backup`, `restore` and `rejoin`.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use ashlar_api::access::date;
use ashlar_api::backup::read_head;
use ashlar_api::client;
use ashlar_api::tonic::transport::Channel;
use ashlar_api::v1::member_client::MemberClient;
use ashlar_api::v1::{BackupHead, BackupOrder, Entry, NodeState, RejoinOrder, RestoreOrder, SnapshotPiece};
use ashlar_formats::text::counted;
use ashlar_formats::units::ByteSize;
use ashlar_formats::update::PIECE_SIZE;
use ashlar_image_builder::keys;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::Context;
use super::contact::{Cluster, Reach};
use crate::commands::node::session::{Session, Target, explain, promptly};
use crate::commands::node::terminal::{self, note};

const PIECE_TIME: Duration = Duration::from_secs(120);
const START_TIME: Duration = Duration::from_secs(600);
const REJOINS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct Backup {
    /// A new file
    file: PathBuf,
    /// Fetch a member's latest scheduled snapshot. This needs no quorum
    #[arg(long)]
    scheduled: bool,
}

#[derive(clap::Args)]
pub struct Restore {
    /// From `ashlar cluster backup`. Without it, the node must be a consensus member, and its own data is used
    file: Option<PathBuf>,
    /// The address of the node that is to be the first consensus member, or the name of a VM
    #[arg(long, value_name = "NODE")]
    node: String,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

impl Backup {
    pub async fn run(self, context: &Context, mut cluster: Cluster) -> Result<()> {
        let shown = self.file.display();
        ensure!(!self.file.exists(), "{shown} is there already; name a new file");
        let folder = std::path::absolute(&self.file)?.parent().map(Path::to_owned).unwrap_or_default();
        let mut draft =
            tempfile::NamedTempFile::new_in(&folder).with_context(|| format!("cannot write {shown}"))?;
        let order = BackupOrder { scheduled: self.scheduled };
        let mut pieces = cluster.call(async |mut client| client.backup(order).await).await?;
        while let Some(piece) = timeout(PIECE_TIME, pieces.message())
            .await
            .context("the curator fell silent")?
            .map_err(explain)?
        {
            draft.write_all(&piece.data).with_context(|| format!("cannot write {shown}"))?;
        }
        let size = draft.stream_position()?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(&self.file)?;
        File::open(folder)?.sync_all()?;
        terminal::done(
            context,
            &format!("wrote {shown} ({}); only keys/recovery.key opens it", ByteSize(size)),
        )
    }
}

/// The head, and the snapshot that follows it.
fn open(context: &Context, path: &Path) -> Result<(BackupHead, impl Read + use<>)> {
    ensure!(path.is_file(), "it is not a file");
    let not_one = "it is not a backup; make one with `ashlar cluster backup`";
    let sealed = age::Decryptor::new_buffered(BufReader::new(File::open(path)?)).context(not_one)?;
    let identity = keys::recovery_identity(&context.dir)?;
    let opened = sealed.decrypt([&identity as &dyn age::Identity].into_iter());
    let mut plain =
        opened.context("it is not for this project's recovery key; name the right project with -C")?;
    Ok((
        read_head(&mut plain).context("it is damaged or cut short, or no backup that this version reads")?,
        plain,
    ))
}

async fn member(session: &Session) -> Result<MemberClient<Channel>> {
    Ok(MemberClient::new(
        client::channel(session.address, Some(&session.identity), &session.key.fingerprint).await?,
    ))
}

impl Restore {
    pub async fn run(self, context: &Context, reach: &Reach) -> Result<()> {
        let mut backup = None;
        if let Some(path) = &self.file {
            // Read once to its end, so that a damaged one is refused before the node hears of it.
            let check = || {
                io::copy(&mut open(context, path)?.1, &mut io::sink())
                    .context("it is damaged or cut short")?;
                open(context, path)
            };
            backup = Some(check().with_context(|| format!("cannot restore {}", path.display()))?);
        }
        let target = Target { node: self.node.clone(), trust: reach.trust.clone() };
        let mut node = member(&Session::at_address(context, &target).await?).await?;
        let source = backup
            .as_ref()
            .map_or("its own data".into(), |(head, _)| format!("the backup of {}", date(head.time)));
        if !self.yes {
            let question = format!(
                "{} becomes the only consensus member, from {source}. Later changes are lost. Type yes: ",
                self.node
            );
            let answer = terminal::ask(&question)?.context("there is no terminal to ask; give --yes")?;
            ensure!(answer.trim().eq_ignore_ascii_case("yes"), "nothing was changed");
        }
        let mut order = RestoreOrder::default();
        if let Some((head, mut snapshot)) = backup {
            order.charter = head.charter;
            loop {
                let mut data = Vec::new();
                let length = (&mut snapshot).take(PIECE_SIZE).read_to_end(&mut data)? as u64;
                if length == 0 {
                    break;
                }
                promptly(node.put_snapshot(SnapshotPiece { offset: order.size, data })).await?;
                order.size += length;
            }
        }
        promptly(node.restore(order)).await?;
        note(&format!("Waiting for {} to serve from {source}", self.node));
        let (reach, deadline) =
            (Reach { via: Some(self.node.clone()), trust: reach.trust.clone() }, Instant::now() + START_TIME);
        loop {
            match async { Cluster::open(context, &reach).await?.nodes().await }.await {
                Ok(_) => return rejoin(context, &reach).await,
                Err(error) if Instant::now() > deadline => {
                    bail!("it does not serve ({error:#}); see `ashlar node logs etcd`")
                }
                Err(_) => sleep(Duration::from_secs(1)).await,
            }
        }
    }
}

/// Tells every node that the cluster has not heard from where the curators are.
pub async fn rejoin(context: &Context, reach: &Reach) -> Result<()> {
    let mut cluster = Cluster::open(context, reach).await?;
    let deadline = Instant::now() + PIECE_TIME;
    let (curators, silent) = loop {
        let nodes = cluster.nodes().await?.into_iter().filter_map(|node| Some((node.healthy, node.record?)));
        let (seated, others): (Vec<_>, Vec<_>) = nodes.partition(|(_, node)| node.seat.is_some());
        // Only from then on is a curator's address on record.
        let heard = seated.into_iter().filter(|(healthy, _)| *healthy);
        let entry = |(_, node): (_, ashlar_api::v1::NodeRecord)| {
            Some(Entry { address: node.report?.address, id: node.id, ..Entry::default() })
        };
        let curators: Vec<_> = heard.filter_map(entry).collect();
        if !curators.is_empty() {
            break (
                curators,
                others.into_iter().filter(|(healthy, node)| !healthy && node.state() == NodeState::Up),
            );
        }
        ensure!(Instant::now() < deadline, "no consensus member has reported in; see `ashlar cluster nodes`");
        sleep(Duration::from_millis(250)).await;
    };
    let order = RejoinOrder { authority: cluster.authority().0.into(), curators };
    let tell = async |id: String| {
        let target = Target { node: id.clone(), trust: reach.trust.clone() };
        let call = async {
            promptly(member(&Session::open(context, &target).await?).await?.rejoin(order.clone())).await
        };
        call.await.inspect_err(|error| note(&format!("{id}: {error:#}"))).is_ok()
    };
    let told: Vec<bool> =
        stream::iter(silent).map(|(_, node)| tell(node.id)).buffer_unordered(REJOINS_AT_ONCE).collect().await;
    let missed = told.iter().filter(|is_told| !**is_told).count();
    let cure = format!(
        "; {missed} did not answer: delete those that are gone, and run `ashlar cluster rejoin` for the rest"
    );
    let cure = if missed > 0 { &cure } else { "" };
    terminal::done(
        context,
        &format!("the cluster serves; told {} where{cure}", counted(told.len() - missed, "node")),
    )
}
