//! The kernel judges [`Plan::rules`]: real packets through a node, between network namespaces of the test's own.
//!
//! ```text
//! left ── eth0 ┐      ┌ veth0 ──────── pod
//!              ├ node ┤
//! right ─ eth1 ┘      └ ashlar-pods ── remote pod (a veth pair stands in for WireGuard)
//! ```

use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsFd;
use std::process::{Child, Command};
use std::time::Instant;
use std::{env, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Protocol, Socket, Type};

use super::*;
use crate::client::global;

const INSIDE: &str = "ASHLAR_TEST_IN_NAMESPACE";
const LIMIT: Duration = Duration::from_secs(30);
/// How long to listen for a packet that must not come.
const QUIET: Duration = Duration::from_millis(300);
const SERVER_PORT: u16 = 8080;
const POD_NODE_PORT: u16 = 30001;
const RIGHT_NODE_PORT: u16 = 30002;
const HOST_PORT: u16 = 80;
const RIGHT_CLUSTER_IP: Ipv4Addr = Ipv4Addr::new(10, 96, 0, 1);

/// Runs the calling test again, in new namespaces that end with it, and only there calls `test`.
fn isolated(test: impl FnOnce(Site)) {
    if env::var_os(INSIDE).is_some() {
        return test(Site::new());
    }
    let output = Command::new("unshare")
        .args("--user --map-root-user --net --pid --mount-proc --kill-child".split(' '))
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(INSIDE, "1")
        .env("PATH", format!("{}:/usr/sbin", env::var("PATH").unwrap()))
        .output()
        .expect("unshare, from util-linux");
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn ip(line: &str) {
    succeed(Command::new("ip").args(line.split(' ')));
}

fn nft(rules: &str) {
    succeed(Command::new("nft").arg(rules));
}

/// Who sent the next packet, if one comes in time.
fn receive(socket: &UdpSocket, limit: Duration) -> Option<SocketAddr> {
    socket.set_read_timeout(Some(limit)).unwrap();
    match socket.recv_from(&mut [0; 128]) {
        Ok((_, sender)) => Some(sender),
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        Err(error) => panic!("cannot receive: {error}"),
    }
}

/// A machine or a pod, on a link of its own to the node, which is its gateway.
struct Host {
    /// Holds its namespace.
    process: Child,
    address: Ipv4Addr,
    gateway: Ipv4Addr,
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

impl Host {
    fn attach(link: &str, [a, b, c]: [u8; 3]) -> Self {
        let process = Command::new("unshare").args(["--net", "sleep", "600"]).spawn().unwrap();
        let (pid, gateway, address) = (process.id(), Ipv4Addr::new(a, b, c, 1), Ipv4Addr::new(a, b, c, 2));
        let host = Self { process, address, gateway };
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        let deadline = Instant::now() + LIMIT;
        while namespace(&pid.to_string()) == namespace("self") {
            assert!(Instant::now() < deadline, "gave up waiting for a network namespace");
            thread::sleep(Duration::from_millis(5));
        }
        ip(&format!("link add {link} type veth peer name uplink netns {pid}"));
        ip(&format!("address add {gateway}/24 dev {link}"));
        ip(&format!("link set {link} up"));
        host.inside(|| {
            ip(&format!("address add {address}/24 dev uplink"));
            ip("link set uplink up");
            ip(&format!("route add default via {gateway}"));
        });
        host
    }

    /// A socket stays in the namespace in which it was made.
    fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = fs::File::open(format!("/proc/{}/ns/net", self.process.id())).unwrap();
        let enter_and_work = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join().unwrap())
    }

    fn udp(&self, port: u16) -> UdpSocket {
        self.inside(|| UdpSocket::bind((self.address, port)).unwrap())
    }

    /// Sends a request to `destination`, which `server` must get and answer. Gives the source that `server` saw.
    #[track_caller]
    fn calls_at(&self, destination: (Ipv4Addr, u16), server: &Host) -> IpAddr {
        let (client, server) = (self.udp(0), server.udp(SERVER_PORT));
        client.send_to(b"request", destination).unwrap();
        let source = receive(&server, LIMIT).expect("the request arrives");
        server.send_to(b"reply", source).unwrap();
        assert_eq!(receive(&client, LIMIT), Some(destination.into()), "the reply arrives");
        source.ip()
    }

    #[track_caller]
    fn calls(&self, server: &Host) -> IpAddr {
        self.calls_at((server.address, SERVER_PORT), server)
    }

    /// Sends an ICMP echo reply that nothing asked for, which conntrack finds invalid and does not track.
    fn stray_packet_arrives(&self, other: &Host, limit: Duration) -> bool {
        let icmp = || UdpSocket::from(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::ICMPV4)).unwrap());
        let (sender, receiver) = (self.inside(icmp), other.inside(icmp));
        sender.send_to(&[0, 0, 0xff, 0xff, 0, 0, 0, 0], (other.address, 0)).unwrap();
        receive(&receiver, limit).is_some()
    }

    #[track_caller]
    fn assert_reaches(&self, other: &Host) {
        assert_eq!(self.calls(other), self.address);
        assert!(self.stray_packet_arrives(other, LIMIT));
    }

    /// Not even in one direction.
    #[track_caller]
    fn assert_cannot_reach(&self, other: &Host) {
        let server = other.udp(SERVER_PORT);
        self.udp(0).send_to(b"request", (other.address, SERVER_PORT)).unwrap();
        assert_eq!(receive(&server, QUIET), None, "a request got through");
        assert!(
            !self.stray_packet_arrives(other, QUIET),
            "a packet that is part of no connection got through"
        );
    }
}

/// The test's own namespace is the node.
struct Site {
    left: Host,
    right: Host,
    pod: Host,
    remote_pod: Host,
}

impl Site {
    fn new() -> Self {
        fs::write(FORWARDING, "1").unwrap();
        let site = Self {
            left: Host::attach("eth0", [192, 0, 2]),
            right: Host::attach("eth1", [198, 51, 100]),
            pod: Host::attach("veth0", [10, 244, 0]),
            remote_pod: Host::attach(LINK, [10, 244, 1]),
        };
        // As kube-proxy does. The endpoint on the right is a server in another node's own network namespace.
        let (pod, right) = (site.pod.address, site.right.address);
        nft(&format!(
            "table ip proxy {{
                chain services {{
                    type nat hook prerouting priority dstnat
                    fib daddr type local udp dport {POD_NODE_PORT} dnat to {pod}:{SERVER_PORT}
                    fib daddr type local udp dport {RIGHT_NODE_PORT} dnat to {right}:{SERVER_PORT}
                    ip daddr {RIGHT_CLUSTER_IP} dnat to {right}
                }}
            }}"
        ));
        site
    }

    fn apply_rules(&self, is_router: bool) {
        nft(&plan(is_router).rules());
    }

    /// The local pod has a port "web", which is also a host port. It is known only if its lease's `uid` is "local".
    fn guard(&self, uid: &str, policy: Value) {
        let port =
            json!({"name": "web", "protocol": "UDP", "containerPort": SERVER_PORT, "hostPort": HOST_PORT});
        let pods = [("local", &self.pod), ("remote", &self.remote_pod)].map(|(name, host)| {
            let (metadata, spec) =
                (json!({"uid": name, "labels": {"is": name}}), json!({"containers": [{"ports": [port]}]}));
            (
                global(name),
                policy::Pod::of(
                    &json!({"metadata": metadata, "spec": spec, "status": {"podIP": host.address}}),
                ),
            )
        });
        let (pods, namespaces, plan) = (pods.into(), Default::default(), plan(false));
        let cluster =
            policy::Cluster::new(&pods, &namespaces, plan.subnet, [(self.pod.address, uid)].into_iter());
        let rules = cluster.rules(&[(global("only"), policy::Policy::of(&json!({"spec": policy})))].into());
        nft(&guard::table(&plan, &rules, &host_ports::of(cluster.local())));
    }
}

fn plan(is_router: bool) -> Plan {
    Plan {
        key: [0; 32],
        mtu: 1420,
        subnet: "10.244.0.0/24".parse().unwrap(),
        pod_range: "10.244.0.0/16".parse().unwrap(),
        service_range: "10.96.0.0/16".parse().unwrap(),
        peers: Vec::new(),
        is_router,
        guards_pods: true,
    }
}

#[test]
fn a_chained_plugin_stays_when_the_list_is_written_again() {
    let mut list = plan(false).cni(&Value::Null);
    list["plugins"].as_array_mut().unwrap().push(json!({"type": "istio-cni"}));
    assert_eq!(plan(false).cni(&list), list);
    let changed = Plan { mtu: 1300, ..plan(false) }.cni(&list);
    assert_eq!((&changed["plugins"][0]["mtu"], &changed["plugins"][1]), (&json!(1300), &list["plugins"][1]));
}

#[test]
fn the_kernel_enforces_policies_and_drops_for_a_pod_that_is_not_known() {
    isolated(|site| {
        let Site { left, right, pod, remote_pod } = &site;
        site.apply_rules(false);
        site.guard("local", json!({}));
        pod.assert_reaches(remote_pod);
        remote_pod.assert_reaches(pod);
        for (uid, policy) in [
            ("other", json!({})),
            ("local", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]})),
        ] {
            site.guard(uid, policy);
            pod.assert_cannot_reach(remote_pod);
            remote_pod.assert_cannot_reach(pod);
        }

        let (remote, named) = (
            json!({"podSelector": {"matchLabels": {"is": "remote"}}}),
            json!({"protocol": "UDP", "port": "web"}),
        );
        let block = json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["198.51.100.0/24", "10.0.0.0/8"]}});
        let policy = json!({
            "podSelector": {},
            "policyTypes": ["Ingress", "Egress"],
            "ingress": [{"from": [remote], "ports": [named]}],
            "egress": [{"to": [block], "ports": [{"protocol": "UDP", "port": 8000, "endPort": 8100}]}],
        });
        site.guard("local", policy);
        assert_eq!([remote_pod.calls(pod), pod.calls(left)], [remote_pod.address, left.gateway]);
        pod.assert_cannot_reach(right);
        pod.assert_cannot_reach(remote_pod);
        assert!(!remote_pod.stray_packet_arrives(pod, QUIET));

        // Neither its own address nor a pod's gets a neighbour in.
        let server = pod.udp(SERVER_PORT);
        left.inside(|| ip(&format!("address add {}/32 dev uplink", remote_pod.address)));
        for source in [left.address, remote_pod.address] {
            left.inside(|| UdpSocket::bind((source, 0)).unwrap())
                .send_to(b"request", (left.gateway, POD_NODE_PORT))
                .unwrap();
            assert_eq!(receive(&server, QUIET), None);
        }
        // Nor does another address get the pod out.
        let (server, borrowed) = (right.udp(SERVER_PORT), Ipv4Addr::new(203, 0, 113, 1));
        pod.inside(|| ip(&format!("address add {borrowed}/32 dev uplink")));
        pod.inside(|| UdpSocket::bind((borrowed, 0)).unwrap())
            .send_to(b"request", (right.address, SERVER_PORT))
            .unwrap();
        assert_eq!(receive(&server, QUIET), None);
    });
}

#[test]
fn a_host_port_leads_to_its_pod_from_outside_and_from_the_pod_itself() {
    isolated(|site| {
        let Site { left, pod, .. } = &site;
        site.apply_rules(false);
        site.guard("local", json!({}));
        assert_eq!(left.calls_at((left.gateway, HOST_PORT), pod), left.address);
        assert_eq!(pod.calls_at((left.gateway, HOST_PORT), pod), pod.gateway);
    });
}

#[test]
fn a_router_joins_its_networks() {
    isolated(|site| {
        let Site { left, right, .. } = &site;
        site.apply_rules(true);
        left.assert_reaches(right);
        right.assert_reaches(left);
    });
}

#[test]
fn a_node_that_is_no_router_keeps_its_networks_apart() {
    isolated(|site| {
        let Site { left, right, .. } = &site;
        // Without the rules, forwarding joins them.
        left.assert_reaches(right);
        site.apply_rules(false);
        left.assert_cannot_reach(right);
        right.assert_cannot_reach(left);
    });
}

#[test]
fn pods_reach_each_other_and_leave_with_the_nodes_address() {
    isolated(|site| {
        let Site { left, right, pod, remote_pod } = &site;
        for is_router in [false, true] {
            site.apply_rules(is_router);
            pod.assert_reaches(remote_pod);
            remote_pod.assert_reaches(pod);
            assert_eq!(pod.calls(left), left.gateway);
            assert_eq!(pod.calls(right), right.gateway);
        }
    });
}

#[test]
fn services_carry_traffic_and_are_a_neighbours_only_way_to_a_pod() {
    isolated(|site| {
        let Site { left, right, pod, remote_pod } = &site;
        left.assert_reaches(pod);
        for is_router in [false, true] {
            site.apply_rules(is_router);
            assert_eq!(left.calls_at((left.gateway, POD_NODE_PORT), pod), left.address);
            assert_eq!(left.calls_at((left.gateway, RIGHT_NODE_PORT), right), left.address);
            assert_eq!(pod.calls_at((RIGHT_CLUSTER_IP, SERVER_PORT), right), right.gateway);
            left.assert_cannot_reach(pod);
            left.assert_cannot_reach(remote_pod);
        }
    });
}
