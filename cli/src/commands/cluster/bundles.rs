//! `ashlar cluster apply` and `bundles`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use ashlar_api::bundle::pack;
use ashlar_api::v1::{Bundle, BundleEntry, BundleState, Nothing};
use ashlar_client::Cluster;
use ashlar_formats::text::printable;
use ashlar_formats::units::Span;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::show::table;
use super::{Context, documents};
use crate::commands::node::terminal;
use crate::commands::target::Reach;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Drift {
    /// Put it back
    Repair,
    /// Leave it, and show the bundle as drifted
    Report,
}

#[derive(clap::Args)]
pub struct Apply {
    name: String,
    /// A folder of .yaml, .yml and .json files, or one file. - is standard input, for what `helm template` or `kustomize` print
    #[arg(id = "folder", value_name = "DIR", required_unless_present = "remove")]
    dir: Option<PathBuf>,
    /// The namespace of objects that name none [default: default]
    #[arg(long, short, value_name = "NAME", conflicts_with = "remove")]
    namespace: Option<String>,
    /// What to do about an object that was edited or deleted by hand
    #[arg(long, default_value = "repair")]
    drift: Drift,
    /// Delete the bundle and its objects
    #[arg(long, conflicts_with_all = ["folder", "drift"])]
    remove: bool,
    /// Also delete the Namespaces, CRDs, claims and volumes that leave the bundle, with all that they hold
    #[arg(long)]
    delete_data: bool,
    /// Take objects over from the bundles that have them now
    #[arg(long = "move", conflicts_with = "remove")]
    move_objects: bool,
    /// Wait this long for it to be applied, and fail if it is not
    #[arg(long, value_name = "TIME")]
    wait: Option<Span>,
}

async fn list(cluster: &mut Cluster) -> Result<Vec<BundleEntry>> {
    Ok(cluster.call(async |mut client| client.list_bundles(Nothing {}).await).await?.bundles)
}

impl Apply {
    pub async fn run(self, context: &Context, reach: &Reach) -> Result<()> {
        let mut documents = self.dir.as_deref().map(documents::read).transpose()?.unwrap_or_default();
        self.namespace.iter().for_each(|namespace| documents::place_in(namespace.trim(), &mut documents));
        let bundle = Bundle {
            name: self.name.trim().to_ascii_lowercase(),
            documents: pack(&documents).map_err(anyhow::Error::msg)?,
            report_only: self.drift == Drift::Report,
            removed: self.remove,
            delete_data: self.delete_data,
            move_objects: self.move_objects,
            ..Bundle::default()
        };
        let mut cluster = reach.open(context).await?;
        if documents.iter().any(|document| document.object["kind"] == "Secret") {
            cluster.require_confirmed()?;
        }
        let done =
            cluster.write(bundle.clone(), async |mut client, bundle| client.put_bundle(bundle).await).await?;
        let started = Instant::now();
        while let Some(limit) = self.wait {
            match list(&mut cluster).await?.into_iter().find(|entry| entry.name == bundle.name) {
                Some(entry) if self.remove || entry.state() != BundleState::Ready => {
                    if started.elapsed() > limit.0 {
                        bail!(
                            "the bundle is stored, but {} after {limit}: {}",
                            state(&entry),
                            printable(&entry.reason)
                        );
                    }
                    sleep(Duration::from_millis(500)).await;
                }
                _ => break,
            }
        }
        terminal::done(context, &done)
    }
}

fn state(entry: &BundleEntry) -> &'static str {
    match entry.state() {
        BundleState::Pending => "pending",
        BundleState::Ready => "ready",
        BundleState::Drifted => "drifted",
        BundleState::Failed => "failed",
    }
}

pub async fn bundles(context: &Context, mut cluster: Cluster) -> Result<()> {
    let entries = list(&mut cluster).await?;
    let drift = |entry: &BundleEntry| if entry.report_only { "report" } else { "repair" };
    if context.json {
        let shown = |it: &BundleEntry| json!({"name": it.name, "state": state(it), "objects": it.objects, "drift": drift(it), "reason": it.reason});
        return terminal::json(&entries.iter().map(shown).collect::<Vec<_>>());
    }
    let row = |it: &BundleEntry| {
        [&it.name, state(it), &it.objects.to_string(), drift(it), &it.reason].map(String::from)
    };
    table(["NAME", "STATE", "OBJECTS", "DRIFT", "REASON"], entries.iter().map(row))
}
