//! Passes connections from a loopback port to the controllers that are ready, taking them in turn.
//!
//! An API server whose etcd has stalled still takes connections, so each is asked for `/readyz`. Connections leave
//! one that fails, but only for one that passes: while all fail, they serve what they can.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_daemon::task;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::client::Client;
use crate::programs::AUTHORITY_FILE;

pub const PORT: u16 = 6444;
/// A JSON list of addresses with ports.
pub const SERVERS_FILE: &str = "servers.json";
const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const PROBE_EVERY: Duration = Duration::from_secs(4);
const PROBE_LIMIT: Duration = Duration::from_secs(8);
/// So many failures in a row close a server's connections. One only puts it last for new ones.
const FAILURES_TO_LEAVE: u8 = 2;
/// A server that falls silent is given up after this long.
const SILENCE: Duration = Duration::from_secs(20);
const MAX_CONNECTIONS: usize = 1024;

/// For each server that has been asked, how many times in a row it has failed.
type Failures = BTreeMap<SocketAddr, u8>;

fn servers() -> Result<Vec<SocketAddr>> {
    Ok(serde_json::from_slice(&std::fs::read(SERVERS_FILE)?)?)
}

fn in_order(mut servers: Vec<SocketAddr>, turn: usize, failures: &Failures) -> Vec<SocketAddr> {
    let rank = |server: &SocketAddr| failures.get(server).map_or(1, |count| 2 * u16::from(*count));
    servers.sort_by_key(rank);
    let best = servers.iter().filter(|server| rank(server) == rank(&servers[0])).count();
    servers[..best].rotate_left(turn.checked_rem(best).unwrap_or(0));
    servers
}

fn must_leave(server: SocketAddr, failures: &Failures) -> bool {
    failures.get(&server).is_some_and(|count| *count >= FAILURES_TO_LEAVE)
        && failures.values().any(|count| *count == 0)
}

/// Gives the connection back for the next time.
async fn probe(server: SocketAddr, open: Option<Client>) -> Result<Client> {
    let client = match open {
        Some(client) => client,
        None => Client::connect(server, &std::fs::read_to_string(AUTHORITY_FILE)?, None).await?,
    };
    client.get("/readyz").await?.context("it has no /readyz")?;
    Ok(client)
}

async fn follow_health(failures: watch::Sender<Failures>) -> Result<()> {
    let mut open = BTreeMap::new();
    loop {
        let (servers, mut probes) = (servers()?, JoinSet::new());
        // With one there is nothing to choose.
        let asked = if servers.len() > 1 { &servers[..] } else { &[] };
        failures.send_modify(|all| all.retain(|server, _| asked.contains(server)));
        for &server in asked {
            let answer = timeout(PROBE_LIMIT, probe(server, open.remove(&server)));
            probes.spawn(async move { (server, answer.await.context("it does not answer").flatten()) });
        }
        open.clear();
        while let Some((server, answer)) = probes.join_next().await.transpose()? {
            let before = failures.borrow().get(&server).copied().unwrap_or(0);
            let count = if answer.is_ok() { 0 } else { before.saturating_add(1) };
            match answer {
                Ok(client) => drop(open.insert(server, client)),
                Err(why) if count == FAILURES_TO_LEAVE => log::warn!("{server} is not ready: {why:#}"),
                Err(_) => {}
            }
            if count == 0 && before >= FAILURES_TO_LEAVE {
                log::info!("{server} is ready");
            }
            failures.send_if_modified(|all| all.insert(server, count) != Some(count));
        }
        sleep(PROBE_EVERY).await;
    }
}

async fn connect(servers: Vec<SocketAddr>) -> Option<TcpStream> {
    for server in servers {
        if let Ok(Ok(stream)) = timeout(CONNECT_LIMIT, TcpStream::connect(server)).await {
            return Some(stream);
        }
    }
    None
}

async fn pass_on(mut client: TcpStream, turn: usize, mut failures: watch::Receiver<Failures>) -> Result<()> {
    let order = in_order(servers()?, turn, &failures.borrow());
    let mut server = connect(order).await.context("no controller answers")?;
    let (address, probes) =
        (server.peer_addr()?, TcpKeepalive::new().with_time(SILENCE / 2).with_interval(SILENCE / 4));
    SockRef::from(&server).set_tcp_keepalive(&probes)?;
    SockRef::from(&server).set_tcp_user_timeout(Some(SILENCE))?;
    server.set_nodelay(true).and(client.set_nodelay(true))?;
    tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => drop(copied?),
        _ = failures.wait_for(|failures| must_leave(address, failures)) => {}
    }
    Ok(())
}

pub async fn run() -> Result<()> {
    let listener = ashlar_daemon::listen((Ipv4Addr::LOCALHOST, PORT).into())?;
    let (failures, room) = (watch::Sender::default(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    task::supervise("health", failures.clone(), follow_health);
    for turn in std::process::id() as usize.. {
        let (place, failures) = (room.clone().acquire_owned().await?, failures.subscribe());
        let Ok((client, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(async move {
            let _place = place;
            pass_on(client, turn, failures).await
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(port: u16) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, port).into()
    }

    #[test]
    fn ready_servers_share_the_turns_and_the_rest_come_last() {
        let failures = [(server(1), 1), (server(2), 0), (server(4), 0)].into();
        for (turn, expected) in [(0, [2, 4, 3, 1]), (1, [4, 2, 3, 1])] {
            assert_eq!(in_order([1, 2, 3, 4].map(server).into(), turn, &failures), expected.map(server));
        }
        assert!(in_order(Vec::new(), 1, &failures).is_empty());
    }

    #[test]
    fn connections_leave_a_sick_server_only_for_a_ready_one() {
        for (own, other, leaves) in [(2, 0, true), (1, 0, false), (9, 1, false), (0, 0, false)] {
            assert_eq!(must_leave(server(1), &[(server(1), own), (server(2), other)].into()), leaves);
        }
    }
}
