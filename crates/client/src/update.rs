//! Sends an update to one node, and waits until the node has kept it or rolled back.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ashlar_api::tonic::transport::Channel;
use ashlar_api::tonic::{self, Code};
use ashlar_api::v1::update_client::UpdateClient;
use ashlar_api::v1::{RollbackOrder, UnstageOrder, UpdateOrder, UpdatePiece, UpdateResult};
use ashlar_formats::impact::{self, Change, Impact};
use ashlar_formats::signed::PublicKey;
use ashlar_formats::status::Status;
use ashlar_formats::text::printable;
use ashlar_formats::units::Span;
use ashlar_formats::update::{Header, Outcome, PIECE_SIZE, read_header, read_range};
use tokio::time::{Instant, sleep, timeout};

use crate::call::{explain, if_known, is_from_node, patiently};
use crate::pins::Certainty;
use crate::{Operator, Session, open_node};

/// How often a broken transfer is taken up again.
const RESUMES: u32 = 20;
const STEP_LIMIT: Duration = Duration::from_secs(120);
/// For a server to come through its firmware once.
const BOOT_TIME: Duration = Duration::from_secs(600);
const NOTE_INTERVAL: Duration = Duration::from_secs(30);
const POLL_LIMIT: Duration = Duration::from_secs(20);
/// For the log of a failed version, which follows the verdict if there is one.
const LOG_WAIT: Duration = Duration::from_secs(5);

/// What a version must do to be kept.
#[derive(Clone)]
pub struct Terms {
    pub health_timeout: Span,
    /// Services and links that need not work.
    pub accept_unhealthy: Vec<String>,
}

pub struct Offer {
    /// An update file, or a URL that the node fetches it from.
    pub file: String,
    pub allow_older: bool,
    pub terms: Terms,
    /// The owner key of each project, if the operator holds it.
    pub owner_key: fn(&Path) -> Option<PublicKey>,
}

/// How a transfer is going.
pub enum Transfer {
    Began { total: u64 },
    Advanced { bytes: u64 },
    Resuming { cause: anyhow::Error },
}

enum SendError {
    /// Trying again may get past it.
    Interrupted(anyhow::Error),
    Fatal(anyhow::Error),
}

impl From<anyhow::Error> for SendError {
    fn from(error: anyhow::Error) -> Self {
        Self::Fatal(error)
    }
}

async fn updater(session: &Session) -> Result<UpdateClient<Channel>> {
    Ok(UpdateClient::new(session.channel().await?))
}

impl Offer {
    pub fn is_url(&self) -> bool {
        ["http://", "https://"].iter().any(|scheme| self.file.to_ascii_lowercase().starts_with(scheme))
    }

    fn open(&self) -> Result<(File, u64)> {
        let cure = "make it with `ashlar build --format update`";
        ensure!(Path::new(&self.file).is_file(), "{} is not a file; {cure}", self.file);
        let file = File::open(&self.file).with_context(|| format!("cannot read {}", self.file))?;
        let size = file.metadata()?.len();
        Ok((file, size))
    }

    /// Only for planning. Each node checks the signature.
    pub fn header(&self) -> Result<Header> {
        let (file, size) = self.open()?;
        let read = read_header(size, |range| read_range(&file, range))
            .with_context(|| format!("cannot use {}", self.file))?;
        Ok(read.0.claimed()?)
    }

    /// What the update would do to a node, as far as its client can tell. The node asks again before it writes.
    pub fn assess(&self, session: &Session, status: &Status, header: &Header) -> Impact {
        let own_key = (self.owner_key)(&session.project);
        let accept_unhealthy: BTreeSet<_> = self.terms.accept_unhealthy.iter().cloned().collect();
        let is_running = status.boot.root_hash == header.root.hash.to_string();
        let mut status = status.clone();
        status.update.previous.take_if(|_| is_running);
        impact::assess(&Change::Update(impact::Update {
            status: &status,
            owners: own_key.as_slice(),
            offers: header.offers.as_ref(),
            etcd: impact::Etcd::Unasked,
            accept_unhealthy: &accept_unhealthy,
        }))
    }

    async fn send_once(
        &self,
        session: &Session,
        unattended: bool,
        progress: &dyn Fn(Transfer),
    ) -> Result<UpdateResult, SendError> {
        let local = (!self.is_url()).then(|| self.open()).transpose()?;
        let order = UpdateOrder {
            url: if self.is_url() { self.file.clone() } else { String::new() },
            size: local.as_ref().map_or(0, |(_, size)| *size),
            allow_older: self.allow_older,
            health_timeout_seconds: self.terms.health_timeout.0.as_secs(),
            accept_unhealthy: self.terms.accept_unhealthy.clone(),
            unattended,
        };
        let mut node = updater(session).await.map_err(SendError::Interrupted)?;
        let (mut answer, mut shown) = (timeout(STEP_LIMIT, node.start(order)).await, None);
        loop {
            let step = match answer.unwrap_or_else(|_| Err(tonic::Status::unavailable("it does not answer")))
            {
                Ok(step) => step.into_inner(),
                Err(status) if is_from_node(&status) && status.code() != Code::Unavailable => {
                    return Err(SendError::Fatal(explain(status)));
                }
                Err(status) => return Err(SendError::Interrupted(explain(status))),
            };
            if !step.refusal.is_empty() {
                return Err(anyhow!("the node refuses the update: {}", printable(&step.refusal)).into());
            }
            if let Some(result) = step.result {
                return Ok(result);
            }
            if step.total > 0 {
                let before = shown.replace(step.done).unwrap_or_else(|| {
                    progress(Transfer::Began { total: step.total });
                    0
                });
                progress(Transfer::Advanced { bytes: step.done.saturating_sub(before) });
            }
            let wanted = step.offset..step.offset.saturating_add(step.length.min(PIECE_SIZE));
            let data = local.as_ref().map(|(file, _)| read_range(file, wanted)).transpose();
            let data = data.with_context(|| format!("cannot read {}", self.file))?.unwrap_or_default();
            answer = timeout(STEP_LIMIT, node.feed(UpdatePiece { job: step.job, offset: step.offset, data }))
                .await;
        }
    }

    /// Leaves the update staged on the node. With `unattended`, the node will not wait to hear from this client again.
    pub async fn send(
        &self,
        session: &Session,
        unattended: bool,
        progress: &dyn Fn(Transfer),
    ) -> Result<UpdateResult> {
        for _ in 0..RESUMES {
            match self.send_once(session, unattended, progress).await {
                Ok(result) => return Ok(result),
                Err(SendError::Interrupted(cause)) => progress(Transfer::Resuming { cause }),
                Err(SendError::Fatal(error)) => return Err(error),
            }
            sleep(Duration::from_secs(3)).await;
        }
        bail!("the transfer keeps breaking, and the node runs on as it was; run this again to resume")
    }
}

impl Terms {
    /// Waits for attempt `number` to end. The node is opened anew each time, since it may move meanwhile.
    pub async fn outcome(&self, operator: &Operator, node: &str, number: u64) -> Result<Outcome> {
        let deadline = Instant::now() + self.longest_wait();
        let (mut failed_at, mut last_note, mut quiet_since) = (None, String::new(), Instant::now());
        loop {
            let poll = async { open_node(operator, node, Certainty::Pinned).await?.full_status().await };
            let polled =
                timeout(POLL_LIMIT, poll).await.unwrap_or_else(|_| Err(anyhow!("it does not answer")));
            let last_seen = match polled {
                Ok(status) => {
                    if let Some(outcome) = verdict(&status, number)? {
                        let awaits_log = outcome.failure.is_some() && outcome.log.is_empty();
                        if !awaits_log || failed_at.get_or_insert_with(Instant::now).elapsed() > LOG_WAIT {
                            return Ok(outcome.clone());
                        }
                    }
                    if let Some(lacking) = &status.update.on_trial {
                        let note = format!("Version {} is on trial: {lacking}", status.version);
                        if note != last_note {
                            operator.note(&note);
                            (last_note, quiet_since) = (note, Instant::now());
                        }
                    }
                    let lacking = status.update.on_trial.map(|it| format!(", on trial: {it}"));
                    format!("it runs version {}{}", status.version, lacking.unwrap_or_default())
                }
                Err(error) => format!("{error:#}"),
            };
            ensure!(
                Instant::now() < deadline,
                "the node has given no verdict ({last_seen}); see its console"
            );
            if quiet_since.elapsed() > NOTE_INTERVAL {
                operator.note(&format!("Waiting for the node's verdict: {last_seen}"));
                quiet_since = Instant::now();
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    pub async fn roll_back(&self, session: &Session) -> Result<UpdateResult> {
        let order = RollbackOrder {
            health_timeout_seconds: self.health_timeout.0.as_secs(),
            accept_unhealthy: self.accept_unhealthy.clone(),
        };
        patiently(updater(session).await?.roll_back(order)).await
    }

    /// Drops the staged version, if there is one, and gives its name. It never reboots the node.
    pub async fn unstage(&self, session: &mut Session) -> Result<Option<String>> {
        if let Some(result) = if_known(updater(session).await?.unstage(UnstageOrder {})).await? {
            return Ok(result.dropped);
        }
        // The first release has only the call that reboots if nothing is staged.
        let staged = session.full_status().await?.update.staged;
        if staged.is_some() {
            self.roll_back(session).await?;
        }
        Ok(staged)
    }

    /// How long one node may take from its reboot to its verdict: two tries and the way back.
    pub fn longest_wait(&self) -> Duration {
        2 * self.health_timeout.0 + 3 * BOOT_TIME
    }
}

/// How attempt `number` ended, if it has. It is an error if someone else has since changed what the node runs.
fn verdict(Status { update, version, .. }: &Status, number: u64) -> Result<Option<&Outcome>> {
    let Some(last) = update.last.as_ref().filter(|last| last.number >= number) else { return Ok(None) };
    ensure!(last.number == number, "someone else has updated the node meanwhile; see `ashlar node status`");
    if last.failure.is_none() {
        let kept = printable(&last.version);
        ensure!(
            *version == last.version && update.on_trial.is_none(),
            "version {kept} was kept, but someone has since taken the node to version {}",
            printable(version)
        );
        ensure!(
            update.staged.is_none(),
            "version {kept} was kept, but someone has since told the node to leave it"
        );
    }
    Ok(Some(last))
}

/// Fails if the node rolled back, after showing the failed version's log.
pub fn require_kept(operator: &Operator, Outcome { version, failure, log, .. }: &Outcome) -> Result<()> {
    let Some(why) = failure else { return Ok(()) };
    for line in log {
        operator.note(&format!("  {line}"));
    }
    bail!("the node rolled back from version {}: {}", printable(version), printable(why))
}
