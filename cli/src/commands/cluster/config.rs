//! `ashlar cluster config`.

use std::io::{Read, stdin};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_api::v1::{Nothing, Settings};
use ashlar_client::Cluster;
use ashlar_formats::text::{decode, printable};
use tokio::time::{Instant, sleep};

use super::{Context, pair};
use crate::commands::node::terminal::{self, note};

/// The cluster ends a trial sooner than this.
const TRIAL_LIMIT: Duration = Duration::from_secs(900);
const LARGEST_CERTIFICATE: u64 = 64 << 10;

#[derive(clap::Subcommand)]
pub enum Config {
    /// Print all settings, or one value
    Get { key: Option<String> },
    /// Change settings, all or none. The value - is read from standard input, which suits passwords and certificates
    Set {
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = pair)]
        values: Vec<(String, String)>,
    },
}

async fn settings(cluster: &mut Cluster) -> Result<Settings> {
    cluster.call(async |mut client| client.get_settings(Nothing {}).await).await
}

fn from_input(key: &str) -> Result<String> {
    if key.to_ascii_lowercase().contains(".certificates.") {
        let mut bytes = Vec::new();
        stdin().take(LARGEST_CERTIFICATE).read_to_end(&mut bytes)?;
        let text = decode(&bytes).context("standard input is not text; give the certificate in PEM")?;
        ensure!(!text.trim().is_empty(), "standard input has no certificate for {key}");
        return Ok(text.into());
    }
    stdin().lines().next().transpose()?.with_context(|| format!("standard input has no line for {key}"))
}

/// Waits for the trial that is running, if one is, and fails if that is undone.
async fn await_trial(cluster: &mut Cluster, earlier: Option<u64>) -> Result<()> {
    let Some(mut trial) =
        settings(cluster).await?.trial.filter(|it| it.failure.is_empty() || Some(it.number) != earlier)
    else {
        return Ok(());
    };
    note(&format!("Trying the settings on {}. This goes on if you stop waiting", trial.nodes.join(" and ")));
    let deadline = Instant::now() + TRIAL_LIMIT;
    while trial.failure.is_empty() {
        ensure!(Instant::now() < deadline, "the trial has not ended; see `ashlar cluster events`");
        sleep(Duration::from_secs(2)).await;
        match settings(cluster).await.map(|settings| settings.trial) {
            Ok(Some(latest)) => trial = latest,
            Ok(None) => return Ok(()),
            Err(_) => {}
        }
    }
    anyhow::bail!("the settings were undone: {}", printable(&trial.failure))
}

async fn set(context: &Context, mut cluster: Cluster, mut values: Vec<(String, String)>) -> Result<()> {
    for (key, value) in values.iter_mut().filter(|(_, value)| value == "-") {
        *value = from_input(key)?;
    }
    let names = |word: &str| values.iter().any(|(key, _)| key.to_ascii_lowercase().contains(word));
    if names("credentials") {
        cluster.require_confirmed()?;
    }
    let is_tried = names(ashlar_formats::kubernetes::PREFIX);
    let earlier = if is_tried { settings(&mut cluster).await?.trial.map(|trial| trial.number) } else { None };
    let new = Settings { values: values.into_iter().collect(), trial: None };
    let done = cluster.write(new, async |mut client, new| client.set_settings(new).await).await?;
    if is_tried {
        await_trial(&mut cluster, earlier).await?;
    }
    terminal::done(context, &done)
}

impl Config {
    pub async fn run(self, context: &Context, mut cluster: Cluster) -> Result<()> {
        let key = match self {
            Self::Get { key } => key,
            Self::Set { values } => return set(context, cluster, values).await,
        };
        let values = settings(&mut cluster).await?.values;
        let known = || values.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let one = key.map(|key| {
            values.get(&key).with_context(|| format!("there is no setting {key:?}; there are {}", known()))
        });
        match (one.transpose()?, context.json) {
            (Some(value), true) => terminal::json(value),
            (Some(value), false) => terminal::line(value),
            (None, true) => terminal::json(&values),
            (None, false) => {
                values.iter().try_for_each(|(key, value)| terminal::line(&format!("{key}={value}")))
            }
        }
    }
}
