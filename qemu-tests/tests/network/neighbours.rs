//! One boot on a network that someone else runs, with other machines, a second router and unwilling time servers.
//!
//! Cards 1 and 2 share subnet 1. Everyone else is in subnet 3, with card 3.

use std::net::{Ipv6Addr, SocketAddrV6, UdpSocket};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use ashlar_qemu_tests::{Guest, Image, PATIENCE, eventually, succeed};
use socket2::{Domain, Protocol, Socket, Type};

use super::site::{Site, ip, isolated};
use super::{Desk, add_card, has_address, soon};

/// The site is no default router for IPv6. Card 3's first choices are taken.
const SERVERS: &str = "
    dhcp-range=10.0.1.50,10.0.1.59 dhcp-host=02:00:00:00:00:01,10.0.1.51 dhcp-host=02:00:00:00:00:02,10.0.1.52
    dhcp-range=10.0.3.60,10.0.3.60 dhcp-host=02:00:00:00:00:03,10.0.3.50
    dhcp-range=fd00:3::60,fd00:3::60,64 dhcp-host=id:00:03:00:01:02:00:00:00:00:03,[fd00:3::50]
    enable-ra ra-param=port3,0,0 dhcp-option=42,10.0.1.2,10.0.1.3,10.0.1.4";

#[test]
fn long_a_node_is_a_good_neighbour_on_someone_elses_network() {
    isolated(Image::standard, |site, mut vm| {
        site.switch(&mut vm, &["port1", "port2"], |_| ());
        site.own_port(&mut vm, "port3", 3);
        for n in 1..=3 {
            add_card(&mut vm, n, "virtio-net-pci", &format!("port{n}"));
        }
        // The site answers ARP for this, but dnsmasq does not take it for its own.
        ip("route add local 10.0.3.50 dev lo");
        ip("address add fd00:3::50/128 dev port3 nodad");
        let time_servers = [
            time_server("10.0.1.2", Some(b"DENY")),
            time_server("10.0.1.3", Some(b"RATE")),
            time_server("10.0.1.4", None),
        ];
        let _server = site.dnsmasq(SERVERS);

        let mut guest = vm.boot_ready();
        let desk = Desk { vm: &vm, address: "10.0.1.51", fingerprint: guest.fingerprint() };
        taken_addresses_are_declined(&mut guest, &desk, &site);
        a_routers_route_is_used_until_it_is_withdrawn(&mut guest);
        time_servers_are_left_in_peace(&desk, &time_servers);

        assert_eq!([1, 2].map(cards_that_answer_arp_for), [[1], [2]]);
        // As Linux has it by default, which shows that a second answer would be seen.
        guest.sh("for link in /proc/sys/net/ipv4/conf/*; do echo 0 >$link/arp_ignore; done");
        assert_eq!(cards_that_answer_arp_for(1), [1, 2]);
    });
}

fn taken_addresses_are_declined(guest: &mut Guest, desk: &Desk, site: &Site) {
    desk.until("the other addresses", |status| {
        ["10.0.1.52", "10.0.3.60", "fd00:3::60"].iter().all(|address| has_address(status, address))
    });
    let addresses = guest.sh("ip address");
    assert!(!addresses.contains("10.0.3.50") && !addresses.contains("fd00:3::50"), "{addresses}");
    assert_eq!(site.count("DHCPDECLINE(port3) 10.0.3.50"), 1);
    assert!(site.count("DHCPDECLINE(port3) 00:03:00:01:02:00:00:00:00:03") > 0);
    assert_eq!(site.count("DHCPDECLINE(switch)"), 0, "one card took the other for another machine");

    let status = succeed(&mut desk.node(&["status"]));
    for warning in
        ["declined 10.0.3.50 from DHCP, since another", "declined fd00:3::50 from DHCPv6, since another"]
    {
        assert!(status.contains(warning), "{status}");
        eventually(warning, || guest.console().contains(warning).then_some(()));
    }
}

/// From `fe80::7`, which is no default router, with a Route Information option for `fd00:7::/48` (RFC 4191).
fn advertise_route(seconds: u32) {
    let link = ip("-o link show port3").split_once(':').unwrap().0.parse().unwrap();
    let on_link = |address: &str| SocketAddrV6::new(address.parse().unwrap(), 0, 0, link).into();
    let header = [134, 0, 0, 0, 64, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let prefix = "fd00:7::".parse::<Ipv6Addr>().unwrap().octets();
    let message = [&header[..], &[24, 3, 48, 0], &seconds.to_be_bytes(), &prefix].concat();
    let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6)).unwrap();
    socket.bind(&on_link("fe80::7")).unwrap();
    socket.set_multicast_hops_v6(255).unwrap();
    socket.send_to(&message, &on_link("ff02::1")).unwrap();
}

fn a_routers_route_is_used_until_it_is_withdrawn(guest: &mut Guest) {
    ip("address add fe80::7/64 dev port3 nodad");
    ip("address add fd00:7::1/128 dev lo");
    guest.sh("! ip route get fd00:7::1");
    advertise_route(600);
    soon(guest, "ip route get fd00:7::1 | grep 'via fe80::7' && ping -c1 -W20 fd00:7::1");
    advertise_route(0);
    soon(guest, "! ip route get fd00:7::1");
}

/// Answers with a kiss-o'-death, or not at all. Gives the moment of each question.
fn time_server(address: &str, kiss: Option<&'static [u8; 4]>) -> Receiver<Instant> {
    ip(&format!("address add {address}/32 dev lo"));
    let (socket, (sender, questions)) = (UdpSocket::bind((address, 123)).unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        let mut question = [0; 48];
        while let Ok((_, client)) = socket.recv_from(&mut question) {
            let _ = sender.send(Instant::now());
            if let Some(code) = kiss {
                let answer = [&[0xe4][..], &[0; 11], code, &[0; 8], &question[40..], &[0; 16]].concat();
                socket.send_to(&answer, client).unwrap();
            }
        }
    });
    questions
}

/// The silent server is listed last, so each question to it follows a chance to ask the others. Meanwhile the
/// node's addresses have changed, which makes it try again as early as it may.
fn time_servers_are_left_in_peace(desk: &Desk, [denying, limiting, silent]: &[Receiver<Instant>; 3]) {
    /// RFC 4330, section 10.
    const LEAST_GAP: Duration = Duration::from_secs(15);
    let asked = [(); 3].map(|()| silent.recv_timeout(PATIENCE).unwrap());
    let gaps = [asked[1] - asked[0], asked[2] - asked[1]];
    assert!(gaps.iter().all(|gap| *gap >= LEAST_GAP), "{gaps:?}");
    assert_eq!([denying, limiting].map(|server| server.try_iter().count()), [1, 1]);

    let clock = desk.until("the status", |_| true).clock;
    let detail = clock.detail.unwrap();
    for cause in
        ["10.0.1.2: it denies", "10.0.1.3: it asks to be asked less often", "10.0.1.4: it does not answer"]
    {
        assert!(!clock.synchronised && detail.contains(cause), "{detail}");
    }
}

/// Asks for card `n`'s address through each port of the switch, while the other is shut.
fn cards_that_answer_arp_for(n: u8) -> Vec<u8> {
    let answers = |card: &u8| {
        for port in [1, 2] {
            let state = if port == *card { "forwarding" } else { "disabled" };
            succeed(Command::new("bridge").args([
                "link",
                "set",
                "dev",
                &format!("port{port}"),
                "state",
                state,
            ]));
        }
        ip("neighbour flush dev switch");
        ip(&format!("neighbour replace 10.0.1.5{n} dev switch use"));
        let entry = eventually("an answer, or none", || {
            Some(ip(&format!("neighbour show 10.0.1.5{n} dev switch")))
                .filter(|it| !it.contains("INCOMPLETE"))
        });
        entry.contains(&format!("lladdr 02:00:00:00:00:0{card}"))
    };
    [1, 2].into_iter().filter(answers).collect()
}
