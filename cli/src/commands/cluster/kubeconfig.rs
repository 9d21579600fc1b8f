//! `ashlar cluster kubeconfig`: makes, lists and revokes administrators of Kubernetes.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_api::access::date;
use ashlar_api::v1::{KubeconfigId, KubeconfigOrder, KubeconfigRecord, NodeEntry, Nothing};
use ashlar_client::Cluster;
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes::{self, API_PORT, SERVER_NAME};
use ashlar_formats::units::Span;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Context;
use super::show::table;
use crate::commands::node::output;
use crate::commands::node::terminal::{self, note};

/// For a controller to tell Kubernetes.
const BINDING_TIME: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Kubeconfig {
    /// How long it works. It never outlasts the certificate that you ask with
    #[arg(long, default_value = "30d", value_name = "TIME")]
    valid_for: Span,
    /// The API's URL, if it is behind a balancer of yours. Otherwise it uses kubernetes.api_address, and
    /// each controller gets a context
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// Write it to this file, which only you can read
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// List those that were made, instead
    #[arg(long, conflicts_with_all = ["valid_for", "server", "output"])]
    list: bool,
    /// Take this one's rights away, instead
    #[arg(long, value_name = "ID", conflicts_with_all = ["valid_for", "server", "output", "list"])]
    revoke: Option<String>,
}

async fn records(cluster: &mut Cluster) -> Result<Vec<KubeconfigRecord>> {
    Ok(cluster.call(async |mut client| client.list_kubeconfigs(Nothing {}).await).await?.kubeconfigs)
}

/// Waits a while for Kubernetes to be told what the records say of `id`, and says whether it was.
async fn settles(cluster: &mut Cluster, id: &str) -> Result<bool> {
    let deadline = Instant::now() + BINDING_TIME;
    while records(cluster)
        .await?
        .iter()
        .any(|it| it.id.eq_ignore_ascii_case(id.trim()) && (it.revoked || !it.bound))
    {
        if Instant::now() > deadline {
            return Ok(false);
        }
        sleep(Duration::from_millis(500)).await;
    }
    Ok(true)
}

async fn list(context: &Context, mut cluster: Cluster) -> Result<()> {
    let state = |record: &KubeconfigRecord| match (record.revoked, record.bound) {
        (true, _) => "revoking",
        (false, true) => "valid",
        (false, false) => "pending",
    };
    let all = records(&mut cluster).await?;
    if context.json {
        let shown = |it: &KubeconfigRecord| json!({"id": it.id, "user": it.user, "state": state(it), "expires": date(it.expires)});
        return terminal::json(&all.iter().map(shown).collect::<Vec<_>>());
    }
    table(
        ["ID", "USER", "STATE", "EXPIRES"],
        all.iter().map(|it| [it.id.clone(), it.user.clone(), state(it).into(), date(it.expires)]),
    )
}

async fn revoke(context: &Context, mut cluster: Cluster, id: &str) -> Result<()> {
    let done = cluster
        .write(KubeconfigId { id: id.into() }, async |mut client, id| client.revoke_kubeconfig(id).await)
        .await?;
    ensure!(
        settles(&mut cluster, id).await?,
        "{done}, but no controller has told Kubernetes yet; see --list"
    );
    terminal::done(context, &done)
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
        if let Some(id) = &self.revoke {
            return revoke(context, cluster, id).await;
        }
        if self.list {
            return list(context, cluster).await;
        }
        if let Some(path) = self.output.as_ref() {
            ensure!(!path.exists(), "{} exists already; remove it, or choose another name", path.display());
        }
        let nodes = cluster.nodes().await?;
        let mut servers: Vec<_> = controllers(&cluster, nodes)
            .into_iter()
            .map(|(name, at)| (name, format!("https://{at}")))
            .collect();
        let settings = cluster.call(async |mut client| client.get_settings(Nothing {}).await).await?;
        // A local VM's network is reached only through ports of its own.
        if let Some(address) = kubernetes::Settings::stored(&settings.values).api_address
            && let Some((name, url)) = servers.first()
            && !url.starts_with("https://127.0.0.1:")
        {
            let image = name.split('@').next().unwrap_or_default();
            servers.insert(0, (format!("{image}@{address}"), format!("https://{address}:{API_PORT}")));
        }
        let (first, _) = servers.first().cloned().with_context(|| {
            format!("no {KUBERNETES_CONTROLLER} is up; include the layer \"kubernetes\", and give a consensus member that role")
        })?;
        if let Some(url) = self.server {
            servers = vec![(first.clone(), url)];
        }
        let order = KubeconfigOrder { valid_for_seconds: self.valid_for.0.as_secs() };
        let made = cluster.call(async |mut client| client.create_kubeconfig(order).await).await?;
        if let Some(record) = &made.record {
            let when =
                if settles(&mut cluster, &record.id).await? { "" } else { ", once a controller is at work" };
            note(&format!("kubeconfig {} works until {}{when}", record.id, date(record.expires)));
        }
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
        let Some(path) = self.output else {
            return output::keep_stdout_from_git().and_then(|()| terminal::json(&config));
        };
        output::write_secret(&path, format!("{config:#}\n").as_bytes())?;
        terminal::done(context, &format!("wrote {}", path.display()))
    }
}
