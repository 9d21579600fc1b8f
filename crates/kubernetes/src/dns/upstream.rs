//! Names from outside the cluster's domain: those of nodes, and what the node's own servers answer.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use simple_dns::{Packet, PacketFlag, RCODE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::PORT;

const FORWARD_LIMIT: Duration = Duration::from_secs(4);
/// A server has this long before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(400);
/// In seconds.
const LONGEST_CACHED: u32 = 30;
const MAX_CACHED: usize = 4096;
const LARGEST_CACHED: usize = 1500;

pub async fn receive(stream: &mut TcpStream) -> std::io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub async fn send(stream: &mut TcpStream, message: &[u8]) -> Result<()> {
    Ok(stream.write_all(&[&u16::try_from(message.len())?.to_be_bytes(), message].concat()).await?)
}

async fn ask(server: SocketAddr, query: &[u8], by_tcp: bool) -> Result<Vec<u8>> {
    if by_tcp {
        let mut stream = TcpStream::connect(server).await?;
        send(&mut stream, query).await?;
        return Ok(receive(&mut stream).await?);
    }
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut reply) = (UdpSocket::bind((any, 0)).await?, Vec::with_capacity(4096));
    socket.connect(server).await?;
    // A pod that chose the id could more easily forge the reply, which every pod would then get from the cache.
    let mut id = [0; 2];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    socket.send(&[&id, &query[2..]].concat()).await?;
    socket.recv_buf(&mut reply).await?;
    Ok([&query[..2], reply.strip_prefix(&id).context("the reply is to something else")?].concat())
}

/// The node's own.
pub fn servers() -> Vec<SocketAddr> {
    let config = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    // These are addresses, so nothing is looked up. A link-local one names its link: "fe80::1%eth0".
    let address = |text: &str| (text, PORT).to_socket_addrs().ok()?.next();
    config.lines().filter_map(|line| address(line.strip_prefix("nameserver ")?.trim())).collect()
}

/// The address of the node with this id or host name. A name with a dot is not a node's to claim.
pub fn node_address(hosts: &str, name: &str) -> Option<IpAddr> {
    let find = |line: &str| {
        let mut words = line.split_whitespace();
        let address: IpAddr = words.next()?.parse().ok()?;
        (!address.is_loopback() && words.any(|word| word.eq_ignore_ascii_case(name))).then_some(address)
    };
    hosts.lines().find_map(find).filter(|_| !name.contains('.'))
}

struct Cached {
    reply: Packet<'static>,
    since: Instant,
    seconds: u32,
}

impl Cached {
    fn of(bytes: &[u8]) -> Option<Self> {
        let reply = Packet::parse(bytes).ok().filter(|_| bytes.len() <= LARGEST_CACHED)?;
        let is_whole = [RCODE::NoError, RCODE::NameError].contains(&reply.rcode())
            && !reply.has_flags(PacketFlag::TRUNCATION);
        let records = reply.answers.iter().chain(&reply.name_servers).chain(&reply.additional_records);
        let seconds = records.map(|record| record.ttl).min().filter(|_| is_whole)?.min(LONGEST_CACHED);
        let mut own = super::zone::empty_reply(&reply, reply.rcode());
        own.answers.extend(reply.answers.into_iter().map(|it| it.into_owned()));
        own.name_servers.extend(reply.name_servers.into_iter().map(|it| it.into_owned()));
        Some(Self { reply: own, since: Instant::now(), seconds })
    }

    fn age(&self) -> Option<u32> {
        self.since.elapsed().as_secs().try_into().ok().filter(|age| *age < self.seconds)
    }

    fn reply_to(&self, id: u16) -> Option<Packet<'static>> {
        let (age, mut reply) = (self.age()?, self.reply.clone());
        reply.set_id(id);
        reply.answers.iter_mut().chain(&mut reply.name_servers).for_each(|record| record.ttl -= age);
        Some(reply)
    }
}

#[derive(Default)]
struct Memory {
    /// By the query without its id.
    cache: HashMap<Vec<u8>, Cached>,
    /// The server that last answered first.
    quickest: Option<SocketAddr>,
}

#[derive(Default)]
pub struct Upstream(Mutex<Memory>);

impl Upstream {
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cached(&self, query: &[u8]) -> Option<Packet<'static>> {
        let (id, rest) = query.split_first_chunk()?;
        self.memory().cache.get(rest)?.reply_to(u16::from_be_bytes(*id))
    }

    /// `query` has been parsed.
    pub async fn forward(&self, mut servers: Vec<SocketAddr>, query: &[u8], by_tcp: bool) -> Option<Vec<u8>> {
        let (quickest, shared, mut asked) =
            (self.memory().quickest, Arc::<[u8]>::from(query), JoinSet::new());
        servers.sort_by_key(|server| Some(*server) != quickest);
        for (turn, server) in (0..).zip(servers) {
            let query = shared.clone();
            asked.spawn(async move {
                sleep(HEAD_START * turn).await;
                Some((server, timeout(FORWARD_LIMIT, ask(server, &query, by_tcp)).await.ok()?.ok()?))
            });
        }
        let (server, reply) = loop {
            if let Ok(Some(answer)) = asked.join_next().await? {
                break answer;
            }
        };
        let mut memory = self.memory();
        memory.quickest = Some(server);
        if memory.cache.len() >= MAX_CACHED {
            memory.cache.clear();
        }
        memory.cache.extend(
            Cached::of(&reply).filter(|_| query.len() <= LARGEST_CACHED).map(|it| (query[2..].into(), it)),
        );
        Some(reply)
    }
}

#[cfg(test)]
mod tests {
    use simple_dns::rdata::RData;
    use simple_dns::{CLASS, Name, Question, ResourceRecord, TYPE};

    use super::*;

    fn query(id: u16, name: &str) -> Vec<u8> {
        let mut query = Packet::new_query(id);
        query.questions.push(Question::new(
            Name::new_unchecked(name),
            TYPE::A.into(),
            CLASS::IN.into(),
            false,
        ));
        query.build_bytes_vec().unwrap()
    }

    #[tokio::test]
    async fn a_dead_server_is_passed_over_and_answers_are_kept() {
        let (dead, alive) =
            (UdpSocket::bind("127.0.0.1:0").await.unwrap(), UdpSocket::bind("127.0.0.1:0").await.unwrap());
        let servers = vec![dead.local_addr().unwrap(), alive.local_addr().unwrap()];
        tokio::spawn(async move {
            let mut bytes = [0; 512];
            while let Ok((length, client)) = alive.recv_from(&mut bytes).await {
                let mut reply = Packet::parse(&bytes[..length]).unwrap().into_reply();
                let record = ResourceRecord::new(
                    reply.questions[0].qname.clone(),
                    CLASS::IN,
                    60,
                    RData::A(Ipv4Addr::LOCALHOST.into()),
                );
                reply.answers.push(record);
                alive.send_to(&reply.build_bytes_vec().unwrap(), client).await.unwrap();
            }
        });
        let upstream = Upstream::default();
        let reply = upstream.forward(servers.clone(), &query(7, "a.test"), false).await.unwrap();
        assert_eq!((Packet::parse(&reply).unwrap().id(), upstream.memory().quickest), (7, Some(servers[1])));
        let cached = upstream.cached(&query(8, "a.test")).unwrap();
        assert_eq!((cached.id(), cached.answers.len()), (8, 1));
        assert!(upstream.cached(&query(8, "b.test")).is_none());
    }

    #[test]
    fn only_the_plain_names_of_nodes_are_taken_from_the_hosts_file() {
        let hosts = "127.0.0.1 localhost\n192.0.2.1 node-a example.test\n";
        let found =
            ["Node-A", "example.test", "localhost", "b"].map(|name| node_address(hosts, name).is_some());
        assert_eq!(found, [true, false, false, false]);
    }
}
