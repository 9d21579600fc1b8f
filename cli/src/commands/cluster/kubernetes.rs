//! `ashlar cluster kubeconfig`, `apply` and `bundles`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use ashlar_api::kubernetes::bundle::pack;
use ashlar_api::kubernetes::client::SERVER_NAME;
use ashlar_api::v1::{Bundle, BundleEntry, BundleState, KubeconfigOrder, NodeEntry, Nothing};
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes::API_PORT;
use ashlar_formats::text::printable;
use ashlar_formats::units::Span;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::contact::{Cluster, Reach};
use super::show::table;
use super::{Context, documents};
use crate::commands::node::terminal::{self, IfThere};

#[derive(clap::Args)]
pub struct Kubeconfig {
    /// How long it works. It cannot be revoked
    #[arg(long, default_value = "30d", value_name = "TIME")]
    valid_for: Span,
    /// The API's URL, if it is behind a balancer of yours. Otherwise each controller gets a context
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Write it to this file, which only you can read
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// The image's name and the address of each controller, those that serve first.
fn controllers(cluster: &Cluster, mut nodes: Vec<NodeEntry>) -> Vec<(String, SocketAddr)> {
    let is_ready = |node: &NodeEntry| node.record.iter().flat_map(|it| &it.report).any(|report| report.ready);
    nodes.sort_by_key(|node| (!node.healthy, !is_ready(node)));
    let records = nodes.into_iter().filter_map(|node| node.record);
    let controllers = records.filter(|node| node.roles.iter().any(|role| role == KUBERNETES_CONTROLLER));
    controllers
        .filter_map(|node| {
            let report = node.report?;
            Some((
                format!("{}@{}", report.image, node.id),
                cluster.route(&node.id, &report.address, API_PORT).ok()?,
            ))
        })
        .collect()
}

impl Kubeconfig {
    pub async fn run(self, context: &Context, mut cluster: Cluster) -> Result<()> {
        let nodes = cluster.nodes().await?;
        let mut servers: Vec<_> = controllers(&cluster, nodes)
            .into_iter()
            .map(|(name, at)| (name, format!("https://{at}")))
            .collect();
        let (first, _) = servers.first().cloned().with_context(|| {
            format!("no {KUBERNETES_CONTROLLER} is up; include the layer \"kubernetes\", and give a consensus member that role")
        })?;
        if let Some(url) = self.server {
            servers = vec![(first.clone(), url)];
        }
        let order = KubeconfigOrder { valid_for_seconds: self.valid_for.0.as_secs() };
        let made = cluster.call(async |mut client| client.create_kubeconfig(order).await).await?;
        let (certificate, key) =
            made.identity.split_at(made.identity.rfind("-----BEGIN").unwrap_or_default());
        let [authority, certificate, key] =
            [&made.authority, certificate, key].map(|pem| BASE64_STANDARD.encode(pem));
        let place = |url| json!({"server": url, "tls-server-name": SERVER_NAME, "certificate-authority-data": authority});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": first,
            "users": [{"name": first, "user": {"client-certificate-data": certificate, "client-key-data": key}}],
            "clusters": Vec::from_iter(servers.iter().map(|(name, url)| json!({"name": name, "cluster": place(url)}))),
            "contexts": Vec::from_iter(
                servers.iter().map(|(name, _)| json!({"name": name, "context": {"cluster": name, "user": first}}))
            ),
        });
        let Some(path) = self.output else { return terminal::json(&config) };
        terminal::write_private(&path, format!("{config:#}\n").as_bytes(), IfThere::Refuse)?;
        terminal::done(context, &format!("wrote {}", path.display()))
    }
}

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
    /// A folder of .yaml, .yml and .json files, or one file
    #[arg(id = "folder", value_name = "DIR", required_unless_present = "remove")]
    dir: Option<PathBuf>,
    /// What to do about an object that was edited or deleted by hand
    #[arg(long, default_value = "repair")]
    drift: Drift,
    /// Delete the bundle, and all its objects
    #[arg(long, conflicts_with_all = ["folder", "drift"])]
    remove: bool,
    /// Wait this long for it to be applied, and fail if it is not
    #[arg(long, value_name = "TIME")]
    wait: Option<Span>,
}

async fn list(cluster: &mut Cluster) -> Result<Vec<BundleEntry>> {
    Ok(cluster.call(async |mut client| client.list_bundles(Nothing {}).await).await?.bundles)
}

impl Apply {
    pub async fn run(self, context: &Context, reach: &Reach) -> Result<()> {
        let documents = self.dir.as_deref().map(documents::read).transpose()?.unwrap_or_default();
        let bundle = Bundle {
            name: self.name.trim().to_ascii_lowercase(),
            documents: pack(&documents).map_err(anyhow::Error::msg)?,
            report_only: self.drift == Drift::Report,
            removed: self.remove,
            ..Bundle::default()
        };
        let mut cluster = Cluster::open(context, reach).await?;
        let outcome = cluster.call(async |mut client| client.put_bundle(bundle.clone()).await).await?;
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
        terminal::done(context, &outcome.message)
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
