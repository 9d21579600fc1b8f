//! `ashlar node update` and `rollback`. Both wait until the node has kept a version or given it up.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use ashlar_api::client;
use ashlar_api::tonic::transport::Channel;
use ashlar_api::tonic::{Code, Status as Refusal};
use ashlar_api::v1::update_client::UpdateClient;
use ashlar_api::v1::{RollbackOrder, UpdateOrder, UpdatePiece, UpdateResult};
use ashlar_formats::status::Status;
use ashlar_formats::text::printable;
use ashlar_formats::units::{ByteSize, Span};
use ashlar_formats::update::{Outcome, PIECE_SIZE, read_range};
use ashlar_image_builder::progress::Progress;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::session::{self, Session, Target, explain, is_from_node};
use super::terminal::{self, note};
use crate::commands::Context;
use crate::report::Steps;

/// How often a broken transfer is taken up again.
const RESUMES: u32 = 20;
const STEP_LIMIT: Duration = Duration::from_secs(120);
/// For a server to come through its firmware once.
const BOOT_TIME: Duration = Duration::from_secs(600);

#[derive(Clone, clap::Args)]
pub struct Terms {
    /// How long the version has to become healthy before the node goes back
    #[arg(long, default_value = "10m", value_name = "TIME")]
    health_timeout: Span,
}

#[derive(Clone, clap::Args)]
pub struct Offer {
    /// NAME.update from `ashlar build --format update`, or a URL that the node fetches it from
    #[arg(value_name = "FILE")]
    pub file: String,
    /// Take a version that is older than the running one
    #[arg(long)]
    allow_older: bool,
    #[command(flatten)]
    pub terms: Terms,
}

#[derive(clap::Args)]
pub struct Update {
    #[command(flatten)]
    offer: Offer,
    /// Only write it. The next reboot tries it
    #[arg(long)]
    stage: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Rollback {
    #[command(flatten)]
    terms: Terms,
    #[command(flatten)]
    target: Target,
}

async fn updater(session: &Session) -> Result<UpdateClient<Channel>> {
    Ok(UpdateClient::new(
        client::channel(session.address, Some(&session.identity), &session.key.fingerprint).await?,
    ))
}

pub async fn status(session: &mut Session) -> Result<Status> {
    Ok(serde_json::from_str(&session.status().await?.json)?)
}

impl Offer {
    pub fn is_url(&self) -> bool {
        ["http://", "https://"].iter().any(|scheme| self.file.to_ascii_lowercase().starts_with(scheme))
    }

    pub fn open(&self) -> Result<(File, u64)> {
        let cure = "make it with `ashlar build --format update`";
        ensure!(Path::new(&self.file).is_file(), "{} is not a file; {cure}", self.file);
        let file = File::open(&self.file).with_context(|| format!("cannot read {}", self.file))?;
        let size = file.metadata()?.len();
        Ok((file, size))
    }

    /// The inner error is one that trying again may get past.
    async fn send_once(&self, session: &Session, progress: &dyn Progress) -> Result<Result<UpdateResult>> {
        let local = (!self.is_url()).then(|| self.open()).transpose()?;
        let order = UpdateOrder {
            url: if self.is_url() { self.file.clone() } else { String::new() },
            size: local.as_ref().map_or(0, |(_, size)| *size),
            allow_older: self.allow_older,
            health_timeout_seconds: self.terms.health_timeout.0.as_secs(),
        };
        let mut node = match updater(session).await {
            Ok(node) => node,
            Err(error) => return Ok(Err(error)),
        };
        let (mut answer, mut shown) = (timeout(STEP_LIMIT, node.start(order)).await, None);
        loop {
            let step = match answer.unwrap_or_else(|_| Err(Refusal::unavailable("it does not answer"))) {
                Ok(step) => step.into_inner(),
                Err(status) if is_from_node(&status) && status.code() != Code::Unavailable => {
                    return Err(explain(status));
                }
                Err(status) => return Ok(Err(explain(status))),
            };
            ensure!(step.refusal.is_empty(), "the node refuses the update: {}", printable(&step.refusal));
            if let Some(result) = step.result {
                return Ok(Ok(result));
            }
            if step.total > 0 {
                let before = shown.replace(step.done).unwrap_or_else(|| {
                    progress.step("Writing the idle slot", Some(step.total));
                    0
                });
                progress.advance(step.done.saturating_sub(before));
            }
            let wanted = step.offset..step.offset.saturating_add(step.length.min(PIECE_SIZE));
            let data = local.as_ref().map(|(file, _)| read_range(file, wanted)).transpose();
            let data = data.with_context(|| format!("cannot read {}", self.file))?.unwrap_or_default();
            answer = timeout(STEP_LIMIT, node.feed(UpdatePiece { job: step.job, offset: step.offset, data }))
                .await;
        }
    }

    /// Leaves the update staged on the node.
    pub async fn send(&self, session: &Session, progress: &dyn Progress) -> Result<UpdateResult> {
        for _ in 0..RESUMES {
            match self.send_once(session, progress).await? {
                Ok(result) => return Ok(result),
                Err(error) => progress.warn(&format!("{error:#}; resuming")),
            }
            sleep(Duration::from_secs(3)).await;
        }
        bail!("the transfer keeps breaking, and the node runs on as it was; run this again to resume")
    }
}

impl Terms {
    /// Waits for attempt `number` to end. `open` is asked again and again, since the node may move meanwhile.
    pub async fn outcome(&self, number: u64, open: impl AsyncFn() -> Result<Session>) -> Result<Outcome> {
        // Two tries and the way back.
        let (deadline, mut said) =
            (Instant::now() + 2 * self.health_timeout.0 + 3 * BOOT_TIME, String::new());
        let mut failed_at = None;
        loop {
            let seen = timeout(Duration::from_secs(20), async { status(&mut open().await?).await }).await;
            let last_word = match seen.unwrap_or_else(|_| Err(anyhow!("it does not answer"))) {
                Ok(Status { update, version, .. }) => {
                    if let Some(last) = update.last.filter(|last| last.number >= number) {
                        ensure!(
                            last.number == number,
                            "someone else has updated the node meanwhile; see `ashlar node status`"
                        );
                        // The log follows in a moment, if there is one.
                        let is_whole = last.failure.is_none() || !last.log.is_empty();
                        if is_whole
                            || failed_at.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(5)
                        {
                            return Ok(last);
                        }
                    }
                    let news =
                        update.on_trial.map(|lacking| format!("Version {version} is on trial: {lacking}"));
                    news.filter(|news| *news != said).into_iter().for_each(|news| {
                        note(&printable(&news));
                        said = news;
                    });
                    format!("it runs version {version}")
                }
                Err(error) => format!("{error:#}"),
            };
            ensure!(
                Instant::now() < deadline,
                "the node has given no verdict ({last_word}); see its console"
            );
            sleep(Duration::from_secs(1)).await;
        }
    }

    pub async fn roll_back(&self, session: &Session) -> Result<UpdateResult> {
        let order = RollbackOrder { health_timeout_seconds: self.health_timeout.0.as_secs() };
        session::patiently(updater(session).await?.roll_back(order)).await
    }
}

pub fn require_kept(Outcome { version, failure, log, .. }: &Outcome) -> Result<()> {
    let Some(why) = failure else { return Ok(()) };
    log.iter().for_each(|line| note(&format!("  {}", printable(line))));
    bail!("the node rolled back from version {}: {}", printable(version), printable(why))
}

pub async fn reboot(session: &mut Session) -> Result<()> {
    session.reconnect().await?;
    let order = ashlar_api::v1::ShutDownRequest { then: ashlar_api::v1::Power::Reboot.into() };
    match session.client.shut_down(order).await {
        Err(status) if is_from_node(&status) => Err(explain(status)),
        _ => Ok(()),
    }
}

impl Update {
    pub async fn run(self, context: &Context) -> Result<()> {
        let mut session = Session::open(context, &self.target).await?;
        let result = self.offer.send(&session, &Steps::default()).await?;
        let UpdateResult { version, number, root_size, fetched, fetched_for_root } = result;
        let state = match number {
            None => "running already",
            Some(_) if self.stage => "staged",
            Some(number) => {
                note(&format!("Sent {}; rebooting", ByteSize(fetched)));
                reboot(&mut session).await?;
                require_kept(
                    &self
                        .offer
                        .terms
                        .outcome(number, async || Session::open(context, &self.target).await)
                        .await?,
                )?;
                "kept"
            }
        };
        if !context.json {
            return terminal::line(&format!("version {} is {state}", printable(&version)));
        }
        let sent = json!({"all": fetched, "for_root": fetched_for_root});
        terminal::json(&json!({"version": version, "state": state, "root_size": root_size, "sent": sent}))
    }
}

impl Rollback {
    pub async fn run(self, context: &Context) -> Result<()> {
        let open = async || Session::open(context, &self.target).await;
        let UpdateResult { version, number, .. } = self.terms.roll_back(&open().await?).await?;
        let Some(number) = number else { return terminal::done(context, "dropped the staged version") };
        note("Rebooting");
        let outcome = self.terms.outcome(number, open).await?;
        // Otherwise the attempt was the version that has been given up.
        if outcome.version == version {
            require_kept(&outcome)?;
        }
        terminal::done(context, &format!("the node runs version {}", printable(&version)))
    }
}
