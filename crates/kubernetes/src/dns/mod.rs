//! The DNS server of a worker's pods. It answers for the cluster from memory, and passes the rest to the node's
//! own servers. While the API is away it goes by what it last heard.

mod upstream;
mod zone;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_daemon::task;
use ipnet::{IpNet, Ipv4Net};
use simple_dns::rdata::RData;
use simple_dns::{Packet, PacketFlag, QTYPE, RCODE, TYPE};
use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use self::upstream::{Upstream, receive, send};
use self::zone::{Service, Slice, Zone};
use super::{balancer, read_json};
use crate::client::{Client, Mirror};

/// The same on every worker, and never routed.
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 20, 10);
/// With another CNI, whose pods may have any address: the subnets of the node's links. Otherwise null.
pub const NEIGHBOURS_FILE: &str = "neighbours.json";
const PORT: u16 = 53;
const NEIGHBOURS_EVERY: Duration = Duration::from_secs(10);
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// Questions that wait for another server, and as many connections.
const MAX_WAITING: usize = 512;

struct Server {
    domain: String,
    pod_range: Ipv4Net,
    services: Mirror<Service>,
    slices: Mirror<Slice>,
    zone: watch::Sender<Zone>,
    neighbours: watch::Sender<Option<Vec<IpNet>>>,
    upstream: Upstream,
    waiting: Semaphore,
}

impl Server {
    /// The node's neighbours could send to its address too.
    fn serves(&self, client: SocketAddr) -> bool {
        let is_own = matches!(client.ip(), IpAddr::V4(address) if address == ADDRESS || self.pod_range.contains(&address));
        is_own
            || self
                .neighbours
                .borrow()
                .as_ref()
                .is_some_and(|all| !all.iter().any(|it| it.contains(&client.ip())))
    }

    /// None if the question is for another server.
    fn known(&self, query: &Packet, bytes: &[u8]) -> Option<Packet<'static>> {
        let of_node = || {
            let name = Some(&query.questions.first()?.qname).filter(|name| name.get_labels().len() == 1)?;
            let address =
                upstream::node_address(&std::fs::read_to_string("/etc/hosts").ok()?, &name.to_string())?;
            Some(zone::reply_with(query, vec![zone::address_record(address)]))
        };
        let own = self.zone.borrow().reply(query);
        own.or_else(of_node).or_else(|| self.upstream.cached(bytes))
    }

    async fn forward(&self, query: &[u8], by_tcp: bool) -> Option<Vec<u8>> {
        let _place = self.waiting.try_acquire().ok()?;
        self.upstream.forward(upstream::servers(), query, by_tcp).await
    }

    async fn answer(&self, bytes: &[u8], by_tcp: bool) -> Option<Vec<u8>> {
        let query = Packet::parse(bytes).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
        let Some(mut reply) = self.known(&query, bytes) else {
            let failed = || zone::empty_reply(&query, RCODE::ServerFailure).build_bytes_vec().ok();
            return self.forward(bytes, by_tcp).await.or_else(failed);
        };
        // A stub resolver does not follow an alias by itself.
        if let Some(RData::CNAME(alias)) = reply.answers.last().map(|record| record.rdata.clone())
            && reply.has_flags(PacketFlag::AUTHORITATIVE_ANSWER)
            && query.questions[0].qtype != QTYPE::TYPE(TYPE::CNAME)
        {
            let mut next = query.clone();
            next.questions[0].qname = alias.0;
            let asked = next.build_bytes_vec().ok()?;
            let found = match self.known(&next, &asked) {
                Some(own) => own.build_bytes_vec().ok(),
                None => self.forward(&asked, by_tcp).await,
            };
            let found = found.as_deref().and_then(|found| Packet::parse(found).ok());
            reply.answers.extend(found.into_iter().flat_map(|found| found.answers).map(|it| it.into_owned()));
        }
        zone::encode(reply, if by_tcp { u16::MAX } else { query.opt().map_or(0, |opt| opt.udp_packet_size) })
    }
}

async fn follow_api(server: Arc<Server>) -> Result<()> {
    let client = Client::local(balancer::PORT).await?;
    match tokio::try_join!(
        client.follow("/api/v1/services", Service::of, &server.services),
        client.follow("/apis/discovery.k8s.io/v1/endpointslices", Slice::of, &server.slices),
    )? {}
}

async fn keep_zone(server: Arc<Server>) -> Result<()> {
    let (mut services, mut slices) = (server.services.subscribe(), server.slices.subscribe());
    loop {
        if let (Some(services), Some(slices)) = (&*services.borrow_and_update(), &*slices.borrow_and_update())
        {
            server.zone.send_replace(Zone::new(&server.domain, services, slices));
        }
        sleep(Duration::from_millis(200)).await;
        tokio::select! {
            changed = services.changed() => changed?,
            changed = slices.changed() => changed?,
        }
    }
}

async fn follow_neighbours(server: Arc<Server>) -> Result<()> {
    loop {
        server.neighbours.send_replace(read_json(NEIGHBOURS_FILE)?);
        sleep(NEIGHBOURS_EVERY).await;
    }
}

async fn serve_tcp(server: Arc<Server>) -> Result<()> {
    let (listener, room) =
        (ashlar_daemon::listen((ADDRESS, PORT).into())?, Arc::new(Semaphore::new(MAX_WAITING)));
    loop {
        let (place, server) = (room.clone().acquire_owned().await?, server.clone());
        let (mut stream, client) = listener.accept().await?;
        tokio::spawn(async move {
            let _place = place;
            while server.serves(client) {
                let query = timeout(IDLE_LIMIT, receive(&mut stream)).await.ok()?.ok()?;
                let reply = server.answer(&query, true).await?;
                timeout(IDLE_LIMIT, send(&mut stream, &reply)).await.ok()?.ok()?;
            }
            Some(())
        });
    }
}

pub async fn run(domain: String, pod_range: Ipv4Net) -> Result<()> {
    let socket = Arc::new(UdpSocket::bind((ADDRESS, PORT)).await.context("cannot listen for DNS")?);
    let server = Arc::new(Server {
        zone: watch::Sender::new(Zone::unknown(&domain)),
        domain,
        pod_range,
        services: Mirror::default(),
        slices: Mirror::default(),
        neighbours: watch::Sender::default(),
        upstream: Upstream::default(),
        waiting: Semaphore::new(MAX_WAITING),
    });
    task::supervise("neighbours", server.clone(), follow_neighbours);
    task::supervise("Services", server.clone(), follow_api);
    task::supervise("names", server.clone(), keep_zone);
    task::supervise("TCP", server.clone(), serve_tcp);
    loop {
        let mut query = Vec::with_capacity(1500);
        let (_, client) = socket.recv_buf_from(&mut query).await?;
        if server.serves(client) {
            let (socket, server) = (socket.clone(), server.clone());
            tokio::spawn(
                async move { socket.send_to(&server.answer(&query, false).await?, client).await.ok() },
            );
        }
    }
}
