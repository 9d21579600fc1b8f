//! `ashlar node status`: whatever is wrong comes first.

use anyhow::{Context as _, Result};
use ashlar_api::access::date;
use ashlar_api::v1::NodeStatus;
use ashlar_client::pins::Certainty;
use ashlar_client::{Operator, Session, open_node};
use ashlar_formats::network::{LinkStatus, PeerStatus};
use ashlar_formats::node_config::ConfigSource;
use ashlar_formats::status::{Phase, ServiceStatus, Status};
use ashlar_formats::storage::{MirrorStatus, Usage, VolumeState};
use ashlar_formats::text::printable;
use ashlar_formats::units::ByteSize;
use serde_json::Value;

use super::many::{Done, Targets};
use super::terminal::{self, columns};
use crate::commands::Context;

const UNREADABLE: &str = "the node is newer than this ashlar; use a newer one, or --json";

pub async fn show(context: &Context, targets: &Targets) -> Result<()> {
    let Some(node) = targets.single() else {
        let row = async |_: &Operator, _: &str, mut node: Session| {
            let status = node.status().await?;
            Ok(match context.json {
                true => Done::Said(summary(&status).unwrap_or_default(), whole(status)?),
                false => Done::Said(summary(&status)?, Value::Null),
            })
        };
        return targets.each(context, (Certainty::Vouched, None), row).await;
    };
    let status =
        open_node(&targets.operator(context).await?, node, Certainty::Vouched).await?.status().await?;
    if context.json {
        terminal::json(&whole(status)?)
    } else {
        describe(&status)?.iter().try_for_each(|line| terminal::line(line))
    }
}

fn whole(status: NodeStatus) -> Result<Value> {
    let mut whole: serde_json::Map<String, Value> = serde_json::from_str(&status.json)?;
    whole.insert("time".into(), status.time.into());
    whole.insert("uptime_ms".into(), status.uptime_ms.into());
    whole.insert("boot_id".into(), status.boot_id.into());
    Ok(whole.into())
}

/// The version, and whatever is wrong.
fn summary(answer: &NodeStatus) -> Result<String> {
    let status: Status = serde_json::from_str(&answer.json).context(UNREADABLE)?;
    let mut parts = vec![format!("version {}, {}", status.version, state(&status))];
    parts.extend(
        status.failures.values().cloned().chain(status.all_warnings().map(|warning| warning.to_string())),
    );
    parts.extend(update_notes(&status));
    Ok(parts.join("; "))
}

fn state(status: &Status) -> &'static str {
    match status {
        Status { shutting_down: true, .. } => "shutting down",
        Status { installer: Some(installer), .. } if installer.question.is_empty() => "installing",
        Status { installer: Some(_), .. } => "the installer is waiting for `ashlar node answer`",
        Status { ready: true, .. } => "ready",
        _ => "not ready",
    }
}

fn update_notes(Status { update, .. }: &Status) -> impl Iterator<Item = String> {
    let notes = [
        update
            .channel
            .as_ref()
            .filter(|it| it.failed)
            .map(|channel| format!("the last check failed: {}", channel.detail)),
        update.on_trial.as_ref().map(|lacking| format!("this version is on trial: {lacking}")),
        update.staged.as_ref().map(|version| format!("the next boot tries version {version}")),
        update.last.as_ref().and_then(|last| {
            Some(format!("rolled back from version {}: {}", last.version, last.failure.as_ref()?))
        }),
    ];
    notes.into_iter().flatten()
}

pub fn describe(answer: &NodeStatus) -> Result<Vec<String>> {
    let status: Status = serde_json::from_str(&answer.json).context(UNREADABLE)?;
    let mut lines = vec![format!("{}: {}", status.network.hostname, state(&status))];
    lines.extend(status.failures.values().map(|cause| format!("failed: {cause}")));
    lines.extend(status.all_warnings().map(|warning| format!("warning: {warning}")));
    if let Some(installer) = &status.installer {
        let step = Some(&installer.step).filter(|step| !step.is_empty());
        lines.extend(step.into_iter().chain(&installer.question).map(|line| format!("installer: {line}")));
    }
    lines.extend(update_notes(&status).map(|note| format!("update: {note}")));
    lines.extend(status.update.last.iter().flat_map(|last| &last.log).map(|line| format!("  {line}")));
    lines.push(String::new());
    lines.extend(columns(&facts(&status, answer)));
    table(
        &mut lines,
        ["LINK", "STATE", "KIND", "MAC", "MTU", "ADDRESSES"],
        status.network.links.iter().map(link),
    );
    let peers =
        status.wireguard.iter().flat_map(|(name, tunnel)| tunnel.peers.iter().map(move |it| peer(name, it)));
    table(&mut lines, ["TUNNEL", "PEER", "ENDPOINT", "LAST HANDSHAKE"], peers);
    table(&mut lines, ["SERVICE", "STATE", "RESTARTS", "DETAIL"], status.services.iter().map(service));
    for (name, service) in status.services.iter().filter(|(_, service)| !service.state.is_healthy()) {
        lines.extend(service.last_output.iter().map(|line| format!("  {name} last wrote: {line}")));
    }
    for (name, service) in &status.services {
        lines.extend(service.denials.iter().map(|denial| format!("  {name}: {denial}")));
    }
    table(&mut lines, ["BOOT PHASE", "FROM", "TOOK"], status.boot.phases.iter().map(phase));
    Ok(lines.iter().map(|line| printable(line).into()).collect())
}

fn table<const N: usize>(lines: &mut Vec<String>, head: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() > 1 {
        lines.push(String::new());
        lines.extend(columns(&rows));
    }
}

fn list(items: &[impl ToString]) -> String {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

fn facts(status: &Status, answer: &NodeStatus) -> Vec<[String; 2]> {
    let Status { boot, config, storage, clock, .. } = status;
    let place = boot.slot.map_or(boot.mode.name().into(), |slot| format!("slot {slot:?}"));
    let place = place
        + &status
            .update
            .previous
            .as_ref()
            .map_or(String::new(), |it| format!(", with version {it} in the other"));
    let secure = if boot.secure_boot { "on" } else { "off" };
    let minutes = answer.uptime_ms / 60_000;
    let up = format!("up {}d {}h {}m", minutes / 1440, minutes / 60 % 24, minutes % 60);
    let origin = match config.source {
        ConfigSource::Image => "the image's own".into(),
        source => {
            format!("{} from {source}{}", config.serial, if config.on_trial { ", on trial" } else { "" })
        }
    };
    let synchronised = match (&clock.server, &clock.detail) {
        (Some(server), _) if clock.synchronised => format!("synchronised with {server}"),
        (_, Some(detail)) => format!("from {}, not synchronised: {detail}", clock.source),
        _ => format!("from {}, not synchronised", clock.source),
    };
    let mut facts = vec![
        ["version".into(), format!("{} {}", status.image, status.version)],
        ["boot".into(), format!("{place}, Secure Boot {secure}, Linux {}, {up}", boot.kernel)],
        ["machine".into(), list(&config.machine)],
        ["config".into(), origin],
        ["roles".into(), list(&status.roles)],
        ["clock".into(), format!("{}, {synchronised}", date(answer.time))],
        ["watchdog".into(), list(boot.watchdog.as_slice())],
        ["dns".into(), list(&Vec::from_iter(status.network.dns.iter().map(|it| status.network.scoped(*it))))],
        ["firewall".into(), status.firewall.state.to_string()],
    ];
    if let Some(channel) = &status.update.channel {
        facts.push(["channel".into(), format!("checked {}: {}", date(channel.checked), channel.detail)]);
    }
    for (name, tunnel) in &status.wireguard {
        let key = list(tunnel.public_key.as_slice());
        facts.push([format!("wireguard {name}"), format!("public key {key}, port {}", tunnel.listen_port)]);
    }
    // A cause that is among the failures has been shown already.
    let volume = |state: VolumeState, encrypted: bool, usage: Option<Usage>, cause: &Option<String>| {
        let cause =
            cause.clone().filter(|cause| !status.failures.values().any(|shown| shown.contains(cause)));
        let encrypted = if encrypted { "encrypted" } else { "not encrypted" };
        let parts = [Some(format!("{state}, {encrypted}")), usage.map(|usage| usage.to_string()), cause];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    };
    let state = volume(storage.state, storage.encrypted, storage.usage, &storage.cause);
    facts.push(["storage".into(), if storage.in_memory { format!("in memory, {state}") } else { state }]);
    facts.extend(
        storage.weak_slot_expires.map(|end| ["weak key slot".into(), format!("until {}", date(end))]),
    );
    if !storage.policy_keys.is_empty() {
        facts.push(["policy keys".into(), list(&storage.policy_keys)]);
    }
    for (name, disk) in &storage.disks {
        let state = volume(disk.state, disk.encrypted, disk.usage, &disk.cause);
        facts.push([format!("disk {name}"), format!("{}: {state}", disk.mount.display())]);
    }
    for (name, mirror) in storage.mirrors() {
        let of = name.map_or(String::new(), |name| format!(" {name}"));
        facts.extend([[format!("mirror{of}"), mirror.to_string()], [format!("scrub{of}"), scrub(mirror)]]);
    }
    facts
}

fn scrub(mirror: &MirrorStatus) -> String {
    let last = mirror.last_scrub.as_ref().map_or("none yet".into(), |last| match last.mismatched_bytes {
        0 => format!("{}: the halves are the same", date(last.finished)),
        bytes => format!("{}: {} differ, which may be free space", date(last.finished), ByteSize(bytes)),
    });
    mirror.scrub_percent.map_or(last.clone(), |percent| format!("running, {percent}%; last: {last}"))
}

fn link(link: &LinkStatus) -> [String; 6] {
    let LinkStatus { name, state, kind, mac, mtu, addresses, gateways, .. } = link;
    let via = if gateways.is_empty() { String::new() } else { format!(" via {}", list(gateways)) };
    [
        name.clone(),
        state.to_string(),
        kind.to_string(),
        mac.to_string(),
        mtu.to_string(),
        list(addresses) + &via,
    ]
}

fn peer(tunnel: &str, PeerStatus { public_key, endpoint, last_handshake }: &PeerStatus) -> [String; 4] {
    [
        tunnel.into(),
        public_key.to_string(),
        list(endpoint.as_slice()),
        last_handshake.map_or("never".into(), date),
    ]
}

fn service((name, service): (&String, &ServiceStatus)) -> [String; 4] {
    let failure = service.last_failure.as_ref().filter(|why| service.detail.as_ref() != Some(why));
    let last = failure
        .cloned()
        .or(service.last_exit.filter(|_| service.detail.is_none()).map(|exit| exit.to_string()));
    let mut detail = Vec::from_iter(service.detail.clone());
    match &service.last_run {
        Some(run) => detail.push(format!(
            "last run {} {}",
            date(run.started),
            run.failure.as_deref().unwrap_or("succeeded")
        )),
        None => detail.extend(last.map(|last| format!("last {last}"))),
    }
    detail.extend(service.next_run.map(|time| format!("next run {}", date(time))));
    [name.clone(), service.state.to_string(), service.restarts.to_string(), detail.join("; ")]
}

fn phase(Phase { name, start_ms, end_ms }: &Phase) -> [String; 3] {
    let seconds = |ms: u64| format!("{:.2}s", ms as f64 / 1e3);
    [name.clone(), seconds(*start_ms), seconds(end_ms.saturating_sub(*start_ms))]
}
