//! Virtual addresses on the local network: those of LoadBalancer Services, and the API's.
//!
//! Each is a /32 on the link of its subnet, announced by gratuitous ARP. It has a lifetime that its holder keeps
//! renewing, so the kernel takes it away from a holder that hangs or crashes.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_daemon::task;
use ashlar_formats::kubernetes::API_PORT;
use ipnet::IpNet;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::client::{Client, Mirror};
use crate::controllers::load_balancers::Service;
use crate::election::{self, Terms};
use crate::network::{IP, nft, removal};
use crate::{COMMAND_LIMIT, balancer, command, read_json};

/// The node's own addresses, each after the name of its link.
pub const LINKS_FILE: &str = "links.json";
pub const API_LEASE: Terms = Terms { name: "ashlar-api-address", free_after: Duration::from_secs(25) };
const SERVICE_LIFETIME: Duration = Duration::from_secs(90);
const TABLE: &str = "ip ashlar-addresses";
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// The link on whose subnet `address` is. One from elsewhere is routed to the node, and any link will do.
fn link_for(links: &[(String, IpNet)], address: Ipv4Addr) -> Result<&str> {
    let address = IpAddr::V4(address);
    ensure!(links.iter().all(|(_, own)| own.addr() != address), "{address} is this node's own address");
    let found = links.iter().find(|(_, own)| own.contains(&address)).or(links.first());
    Ok(&found.context("the node has no link with an address")?.0)
}

async fn hold(address: Ipv4Addr, lifetime: Duration, is_new: bool) -> Result<()> {
    let links: Vec<_> = read_json(LINKS_FILE)?;
    let (link, seconds) = (link_for(&links, address)?, lifetime.as_secs());
    let line =
        format!("address replace {address}/32 dev {link} valid_lft {seconds} preferred_lft {seconds}\n");
    command(&[IP, "-batch", "-"], &line, COMMAND_LIMIT).await?;
    if is_new {
        log::info!("holding {address} on {link}");
        let link = link.to_owned();
        tokio::spawn(async move {
            let announce = ["/usr/bin/arping", "-q", "-U", "-c", "3", "-I", &link, &address.to_string()];
            if let Err(error) = command(&announce, "", COMMAND_LIMIT).await {
                log::warn!("cannot announce {address}: {error:#}");
            }
        });
    }
    Ok(())
}

/// If this fails, the address is gone already or soon will be.
async fn give_up(address: Ipv4Addr) {
    let links: Vec<_> = read_json(LINKS_FILE).unwrap_or_default();
    if let Ok(link) = link_for(&links, address)
        && command(&[IP, "address", "delete", &format!("{address}/32"), "dev", link], "", COMMAND_LIMIT)
            .await
            .is_ok()
    {
        log::info!("gave up {address}");
    }
}

/// A Service's address leads to its pods, and not to the node's own ports.
fn rules(addresses: &BTreeSet<Ipv4Addr>) -> String {
    let drop = |address| format!("ip daddr {address} meta l4proto != icmp ct status & dnat == 0 drop\n");
    let drops: String = addresses.iter().map(drop).collect();
    format!(
        "{}table {TABLE} {{\nchain input {{\ntype filter hook input priority filter\n{drops}}}\n}}\n",
        removal(TABLE)
    )
}

async fn follow_services(services: Mirror<Service>) -> Result<()> {
    match Client::local(balancer::PORT).await?.follow("/api/v1/services", Service::of, &services).await? {}
}

/// Holds the addresses that the elected controller has placed on `node`. While the API is away, it keeps them.
pub async fn for_services(node: &str) -> Result<()> {
    let (mirror, mut told_to_stop) = (Mirror::default(), signal(SignalKind::terminate())?);
    let (mut services, mut held) = (mirror.subscribe(), BTreeSet::new());
    task::supervise("Services", mirror.clone(), follow_services);
    loop {
        let wanted: BTreeSet<_> = (services.borrow_and_update().iter().flatten())
            .filter_map(|(_, service)| {
                service.place.as_ref().filter(|it| it.node == node).map(|it| it.address)
            })
            .collect();
        for address in held.difference(&wanted) {
            give_up(*address).await;
        }
        let links: Vec<_> = read_json(LINKS_FILE)?;
        if wanted != held {
            nft(&rules(&wanted.iter().copied().filter(|it| link_for(&links, *it).is_ok()).collect())).await?;
        }
        for address in &wanted {
            if let Err(error) = hold(*address, SERVICE_LIFETIME, !held.contains(address)).await {
                log::warn!("cannot hold {address}: {error:#}");
            }
        }
        held = wanted;
        tokio::select! {
            _ = timeout(SERVICE_LIFETIME / 4, services.changed()) => {}
            _ = told_to_stop.recv() => break,
        }
    }
    for address in held {
        give_up(address).await;
    }
    nft(&removal(TABLE)).await
}

/// Returns when the local API server is no longer fit for the address, or another controller may have it.
async fn serve_api(client: &Client, lease: &mut election::Lease<'_>, address: Ipv4Addr) -> Result<()> {
    let lifetime = API_LEASE.renew_every() + API_LEASE.renew_limit();
    let (mut is_new, mut has_failed) = (true, false);
    loop {
        hold(address, lifetime, std::mem::take(&mut is_new)).await?;
        sleep(API_LEASE.renew_every()).await;
        let ready = timeout(API_LEASE.renew_every(), client.get("/readyz")).await;
        let had_failed = std::mem::replace(&mut has_failed, !matches!(ready, Ok(Ok(_))));
        ensure!(!(had_failed && has_failed), "the API server here is not ready");
        lease.renew().await?;
    }
}

/// Holds the API's address while `node` has its Lease, and its API server is ready.
pub async fn for_api(node: &str, address: Ipv4Addr) -> Result<()> {
    let mut told_to_stop = signal(SignalKind::terminate())?;
    loop {
        let connect = async {
            sleep(RETRY_AFTER).await;
            let client = Client::local(API_PORT).await?;
            client.get("/readyz").await.map(|_| client)
        };
        let client = tokio::select! {
            client = connect => if let Ok(client) = client { client } else { continue },
            _ = told_to_stop.recv() => return Ok(()),
        };
        let mut lease = tokio::select! {
            won = election::win(&client, API_LEASE, node) => if let Ok(lease) = won { lease } else { continue },
            _ = told_to_stop.recv() => return Ok(()),
        };
        let ended = tokio::select! {
            ended = serve_api(&client, &mut lease, address) => ended,
            _ = told_to_stop.recv() => Ok(()),
        };
        give_up(address).await;
        // Otherwise the others wait until it is free.
        let _ = timeout(RETRY_AFTER, lease.release()).await;
        match ended {
            Ok(()) => return Ok(()),
            Err(error) => log::warn!("{error:#}"),
        }
    }
}

#[test]
fn an_address_goes_on_the_link_of_its_subnet_and_is_never_the_nodes_own() {
    let links = [("eth0", "192.0.2.5/24"), ("eth1", "10.0.0.5/24")]
        .map(|(name, net)| (name.into(), net.parse().unwrap()));
    let link = |address: &str| link_for(&links, address.parse().unwrap()).ok();
    assert_eq!(
        [link("10.0.0.9"), link("198.51.100.1"), link("10.0.0.5")],
        [Some("eth1"), Some("eth0"), None]
    );
}
