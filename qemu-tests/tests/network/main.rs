//! A node on a data-centre network, against dnsmasq and chrony.

mod bmc;
mod neighbours;
mod seeded;
mod site;

use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use ashlar_formats::network::{ClockSource, LinkState, LinkStatus};
use ashlar_formats::node_config::NodeConfig;
use ashlar_formats::status::Status;
use ashlar_qemu_tests::{Guest, Image, PATIENCE, Vm, guide, succeed};
use serde_json::json;

use self::site::{Site, ip, isolated};

const RACK: &str = r#"
roles = ["probe"]

[network.links.bond0]
bond = { mode = "active-backup", members = [{ mac = "02:00:00:00:00:02" }, { pci = "00:11.0" }] }

[network.links.data]
vlan = { parent = "bond0", id = 10 }
addresses = ["10.0.10.5/24", "fd00:10::5/64"]
routes = [{ to = "198.51.100.0/24", via = "10.0.10.1" }]

[network.links.jumbo]
match = { driver = "e1000" }

[network.links.left]
bond = { mode = "lacp", members = [{ pci = "00:14.0" }, { pci = "00:16.0" }] }
addresses = ["fe80::a/64"]

[network.links.right]
bond = { mode = "lacp", members = [{ pci = "00:15.0" }, { pci = "00:17.0" }] }
addresses = ["fe80::b/64"]
"#;

const RACK_SERVERS: &str = "
    enable-ra host-record=ntp.rack.test,10.0.10.1
    dhcp-range=set:main,10.0.1.50,10.0.1.59 dhcp-range=fd00:1::50,fd00:1::50,slaac,64
    dhcp-host=02:00:00:00:00:02,10.0.1.52,rack7 dhcp-option=tag:main,42,10.0.1.1 dhcp-option=tag:main,119,rack.test
    dhcp-range=set:jumbo,10.0.3.50,10.0.3.50 dhcp-option=tag:jumbo,26,9000
    dhcp-range=set:lone,10.0.8.50,10.0.8.50 dhcp-option=tag:lone,1,255.255.255.255 dhcp-option=tag:lone,3,10.0.8.9
    dhcp-option=tag:lone,121,0.0.0.0/0,192.0.2.1,192.0.2.1/32,0.0.0.0";

/// Card N is QEMU's device `cardN`, at `00:1N.0`, with a MAC address that ends in N.
fn add_card(vm: &mut Vm, n: u8, model: &str, netdev: &str) {
    vm.add(&[
        "-device",
        &format!("{model},id=card{n},netdev={netdev},addr=0x1{n},mac=02:00:00:00:00:0{n},romfile="),
    ]);
}

fn set_carrier(guest: &Guest, card: u8, up: bool) {
    guest.qemu.monitor("set_link", json!({ "name": format!("card{card}"), "up": up })).unwrap();
}

fn card(status: &Status, n: u8) -> Option<&LinkStatus> {
    status.network.links.iter().find(|link| link.driver.is_some() && link.mac.0[5] == n)
}

fn has_address(status: &Status, address: &str) -> bool {
    status.network.addresses.contains(&address.parse().unwrap())
}

/// The operator's desk, which reaches the node at `address`.
struct Desk<'a> {
    vm: &'a Vm,
    address: &'static str,
    fingerprint: String,
}

impl Desk<'_> {
    fn node(&self, arguments: &[&str]) -> Command {
        let mut command = self.vm.ashlar();
        command.arg("node").args(arguments).args([
            "--node",
            self.address,
            "--fingerprint",
            &self.fingerprint,
        ]);
        command
    }

    fn apply(&self, config: &str) -> Command {
        std::fs::write(self.vm.path("next.toml"), config).unwrap();
        self.node(&["apply", self.vm.path("next.toml").to_str().unwrap()])
    }

    fn until(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        let deadline = Instant::now() + PATIENCE / 2;
        loop {
            let output = self.node(&["status", "--json"]).output().unwrap();
            match serde_json::from_slice(&output.stdout) {
                Ok(status) if holds(&status) => return status,
                _ => assert!(
                    Instant::now() < deadline,
                    "never saw {what}: {}",
                    String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
                        .split_whitespace()
                        .collect::<String>()
                ),
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

/// Runs a script in the guest until it succeeds.
fn soon(guest: &mut Guest, script: &str) {
    guest.sh(&format!(
        "for try in $(seq 90); do {{ {script}; }} && exit; sleep 1; done; ip address; ip route; false"
    ));
}

/// Boots a node with [`RACK`] for its config and a watchdog that powers it off.
fn in_a_rack(test: impl FnOnce(Guest, &Desk, &Site)) {
    isolated(Image::generic, |site, mut vm| {
        site.switch(&mut vm, &["port1", "port2"], |_| ());
        site.own_port(&mut vm, "port3", 3);
        site.own_port(&mut vm, "port8", 8);
        ip("link set port3 mtu 9000");
        ip("address add 192.0.2.1/32 dev port8");
        add_card(&mut vm, 1, "virtio-net-pci", "port1");
        add_card(&mut vm, 2, "virtio-net-pci", "port2");
        add_card(&mut vm, 3, "e1000", "port3");
        // Cables join card 4 to 5, and 6 to 7. LACP wants to know the speed.
        for n in 4..8 {
            vm.add(&["-netdev", &format!("hubport,id=cable{n},hubid={}", 10 + n / 2)]);
            add_card(&mut vm, n, "virtio-net-pci,speed=1000,duplex=full", &format!("cable{n}"));
        }
        vm.add(&["-device", "pcie-root-port,id=bay,chassis=1", "-rtc", "base=2000-01-01"]);
        vm.add(&["-device", "i6300esb", "-action", "watchdog=poweroff"]);
        vm.give_config(RACK);
        let _servers = (site.dnsmasq(RACK_SERVERS), site.chronyd());

        let guest = vm.boot_ready();
        let desk = Desk { vm: &vm, address: "10.0.10.5", fingerprint: guest.fingerprint() };
        test(guest, &desk, &site);
    });
}

#[test]
fn a_node_in_a_rack_keeps_its_network_through_faults_and_changes() {
    in_a_rack(|mut guest, desk, site| {
        addresses_names_and_time_come_from_the_site(&mut guest, desk);
        bonds_outlive_a_link(&mut guest);
        jumbo_frames_cause_no_endless_flapping(&mut guest, desk, site);
        a_card_is_plugged_in_and_pulled_out(&mut guest, desk);
        disturbs_nothing_else(&mut guest, site, |guest| a_change_takes_effect(guest, desk));

        assert!(!guest.console().contains(": cannot "));
        assert!(desk.until("the status", |_| true).boot.watchdog.unwrap().contains("i6300ESB"));
    });
}

#[test]
fn long_a_change_that_cuts_the_node_off_is_undone_and_a_hung_init_starves_the_watchdog() {
    in_a_rack(|mut guest, desk, site| {
        addresses_names_and_time_come_from_the_site(&mut guest, desk);
        disturbs_nothing_else(&mut guest, site, |guest| {
            let first_vlan = guest.sh("cat /sys/class/net/data/ifindex");
            let mut apply = desk.apply(&RACK.replace("id = 10", "id = 11"));
            assert!(!apply.args(["--confirm-within", "1m"]).output().unwrap().status.success());
            guest.expect("was not confirmed within 1m, and was undone");
            desk.until("the old VLAN again", |status| has_address(status, "10.0.10.5"));
            assert_ne!(guest.sh("cat /sys/class/net/data/ifindex"), first_vlan);
        });
        assert!(!guest.console().contains(": cannot "));

        // The trial took a minute, in which a watchdog that was not fed would have acted.
        guest.sh("cd /sys/fs/cgroup; mkdir hung; echo 1 > hung/cgroup.procs; echo 1 > hung/cgroup.freeze");
        guest.wait_until_off();
    });
}

fn addresses_names_and_time_come_from_the_site(guest: &mut Guest, desk: &Desk) {
    // By DHCP for the first member's MAC address, by SLAAC, by DHCPv6, and from the config.
    let all = ["10.0.1.52", "10.0.3.50", "fd00:1::ff:fe00:2", "fd00:1::50", "10.0.10.5", "fd00:10::5"];
    let status = desk.until("every address, and the time", |status| {
        all.iter().all(|address| has_address(status, address))
            && status.clock.synchronised
            && status.clock.server.as_deref() == Some("10.0.1.1")
    });
    assert_eq!(json!([status.network.addresses[0], status.network.problems]), json!([all[0], []]));
    assert_eq!(guest.sh("hostname; cat /etc/hostname; hostname -i"), "rack7\nrack7\n10.0.1.52");
    guest.sh("ping -c1 -W20 fd00:1::1 && ping -c1 -W20 fd00:10::1");
    guest.sh("ip route get 2001:db8::1 | grep 'via fe80::ff:fe00:101 dev bond0'");
    guest.sh("ip route get 198.51.100.7 | grep 'via 10.0.10.1 dev data'");
    guest.sh("ping -c1 -W20 ntp | grep 'from 10.0.10.1'");

    assert_eq!(status.clock.source, ClockSource::Server);
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, said, after) = (now(), guest.sh("date +%s").parse().unwrap(), now());
    assert!((before - 2..=after + 2).contains(&said), "{said} is not from {before} to {after}");
    soon(guest, "hwclock -r -u | grep -v 2000");
}

fn bonds_outlive_a_link(guest: &mut Guest) {
    let across = "ping -c1 -W2 10.0.1.1 && ping -c1 -W2 10.0.10.1 && ping -c1 -W2 fe80::b%left";
    let in_aggregate = |ports| format!("grep 'Number of ports: {ports}' /proc/net/bonding/left");
    soon(guest, &format!("{across} && {}", in_aggregate(2)));
    guest.sh("grep -i 'Partner Mac Address: 02:00:00:00:00:05' /proc/net/bonding/left");
    for (cards, active) in [([1, 4, 5], 2), ([2, 6, 7], 1)] {
        cards.iter().for_each(|card| set_carrier(guest, *card, false));
        let mac_of_active =
            "cat /sys/class/net/$(cat /sys/class/net/bond0/bonding/active_slave)/bonding_slave/perm_hwaddr";
        soon(
            guest,
            &format!(
                "{mac_of_active} | grep {active}$ && grep 'Status: down' /proc/net/bonding/left && {across}"
            ),
        );
        cards.iter().for_each(|card| set_carrier(guest, *card, true));
        soon(guest, "! grep 'Status: down' /proc/net/bonding/*");
    }
}

/// An e1000 resets when its MTU is set, and the site takes the carrier after each acknowledgement too.
fn jumbo_frames_cause_no_endless_flapping(guest: &mut Guest, desk: &Desk, site: &Site) {
    let mut flaps = 0;
    while flaps < site.count("DHCPACK(port3)") {
        flaps = site.count("DHCPACK(port3)");
        assert!(flaps < 5, "the client and the link chase each other");
        set_carrier(guest, 3, false);
        desk.until("the loss", |status| card(status, 3).unwrap().state == LinkState::NoCarrier);
        set_carrier(guest, 3, true);
        desk.until("the lease", |status| card(status, 3).unwrap().dhcp4.as_deref() == Some("bound"));
    }
    assert!(flaps > 0, "dnsmasq's log shows no acknowledgement on port3, so the carrier was never taken");
    guest.sh("ip address show | grep 'mtu 9000' && ping -c1 -W20 -s 8900 10.0.3.1");
}

fn a_card_is_plugged_in_and_pulled_out(guest: &mut Guest, desk: &Desk) {
    let device = "virtio-net-pci,id=card8,netdev=port8,bus=bay,mac=02:00:00:00:00:08,romfile=";
    assert_eq!(guest.qemu.monitor_line(&format!("device_add {device}")).unwrap(), "");
    let status = desk.until("a lease on the new card", |status| has_address(status, "10.0.8.50"));
    let link = card(&status, 8).unwrap();
    assert_eq!(json!([link.addresses[0], link.gateways]), json!(["10.0.8.50/32", ["192.0.2.1"]]));
    guest.sh(&format!(
        "ip route get 203.0.113.1 oif {} | grep 'via 192.0.2.1' && ping -c1 -W20 192.0.2.1",
        link.name
    ));
    guest.qemu.monitor("device_del", json!({ "id": "card8" })).unwrap();
    desk.until("the card gone", |status| card(status, 8).is_none());
}

/// Checks that `change` leaves alone the bond, its lease, and a link and a route that someone else made.
fn disturbs_nothing_else(guest: &mut Guest, site: &Site, change: impl FnOnce(&mut Guest)) {
    guest.sh("ip link add link bond0 name theirs type vlan id 77 && ip route add 10.245.0.0/16 via 10.0.1.7");
    let untouched =
        "cat /sys/class/net/theirs/ifindex /sys/class/net/bond0/carrier_changes; ip route show 10.245.0.0/16";
    let before = (guest.sh(untouched), site.count("DHCPDISCOVER(switch)"));
    assert!(before.1 > 0, "dnsmasq's log shows no discovery on the switch");
    change(guest);
    assert_eq!((guest.sh(untouched), site.count("DHCPDISCOVER(switch)")), before);
}

fn a_change_takes_effect(guest: &mut Guest, desk: &Desk) {
    let (kept, _) = RACK.split_once("[network.links.left]").unwrap();
    succeed(&mut desk.apply(&format!("hostname = 'db1'\ntime.servers = ['ntp.rack.test']\n{kept}")));
    let status =
        desk.until("the new time server", |status| status.clock.server.as_deref() == Some("ntp.rack.test"));
    assert_eq!(
        (guest.sh("hostname; ls /proc/net/bonding"), card(&status, 4).unwrap().state),
        ("db1\nbond0".into(), LinkState::Up)
    );
}

#[test]
fn long_a_bmcs_usb_link_in_a_low_slot_comes_last() {
    isolated(Image::generic, |site, mut vm| {
        site.own_port(&mut vm, "port1", 1);
        site.own_port(&mut vm, "bmc", 2);
        add_card(&mut vm, 1, "virtio-net-pci", "port1");
        vm.add(&["-device", "qemu-xhci,addr=0xa", "-device", "usb-net,netdev=bmc,mac=02:00:00:bb:bb:bb"]);
        let _server = site.dnsmasq(
            "dhcp-range=10.0.1.50,10.0.1.50 dhcp-range=set:bmc,10.0.2.2,10.0.2.2 dhcp-option=tag:bmc,1,255.255.255.252",
        );
        let mut guest = vm.boot();
        assert!(guest.ready().contains("address=10.0.1.50"));
        let desk = Desk { vm: &vm, address: "10.0.1.50", fingerprint: guest.fingerprint() };
        let is_leased = |link: &LinkStatus| link.usb && !link.gateways.is_empty();
        let network =
            desk.until("the BMC's lease", |status| status.network.links.iter().any(is_leased)).network;
        assert_eq!(json!([network.hostname, network.addresses]), json!(["test-000001", ["10.0.1.50"]]));
        guest.sh("ip route get 192.0.2.1 | grep 'via 10.0.1.1' && ping -c1 -W20 10.0.2.1");
    });
}

/// dnsmasq grants two minutes at least, so its replies are cut to one on the way.
fn shorten_lease(frame: &mut [u8]) {
    if let Some(at) = frame.windows(6).position(|option| option == [51, 4, 0, 0, 0, 120]) {
        frame[at + 5] = 60;
        // A UDP checksum of zero is none.
        frame[40..42].fill(0);
    }
}

#[test]
fn long_a_lease_of_a_minute_is_renewed_rebound_lost_and_found() {
    isolated(Image::standard, |site, mut vm| {
        site.switch(&mut vm, &["port1"], shorten_lease);
        add_card(&mut vm, 1, "virtio-net-pci", "port1");
        vm.give_config(
            "roles = ['probe']
            network.links.card = { match = { driver = 'virtio_net' }, addresses = ['10.0.1.5/24'] }
            network.links.leased.vlan = { parent = 'card', id = 10 }",
        );
        let settings = "dhcp-range=10.0.10.50,10.0.10.50,2m dhcp-option=58,30 dhcp-option=59,52";
        // At first the server makes offers, but ignores every message that names an address.
        let server = site.dnsmasq(&format!("{settings} dhcp-match=set:request,50 dhcp-ignore=tag:request"));
        let mut guest = vm.boot_ready();
        let desk = Desk { vm: &vm, address: "10.0.1.5", fingerprint: guest.fingerprint() };
        let is_doing = |status: &Status, activity| {
            status.network.links.iter().any(|link| link.dhcp4.as_deref() == Some(activity))
        };
        desk.until("a request", |status| is_doing(status, "requesting"));
        set_carrier(&guest, 1, false);
        guest.expect("leased: no carrier");
        drop(server);
        let server = site.dnsmasq(settings);
        set_carrier(&guest, 1, true);
        desk.until("a lease", |status| has_address(status, "10.0.10.50"));

        let (offers, kept) =
            (site.count("DHCPOFFER"), |status: &Status| assert!(has_address(status, "10.0.10.50")));
        desk.until("three renewals", |status| (kept(status), site.count("DHCPACK") > 3).1);
        assert_eq!(site.count("DHCPOFFER"), offers);
        drop(server);
        desk.until("rebinding", |status| (kept(status), is_doing(status, "rebinding")).1);
        desk.until("the end of the lease", |status| !has_address(status, "10.0.10.50"));
        let _server = site.dnsmasq(settings);
        desk.until("a new lease", |status| has_address(status, "10.0.10.50"));
        guest.sh("ping -c1 -W20 10.0.10.1");
    });
}

#[test]
fn the_guides_config_is_accepted() {
    let config: NodeConfig = toml::from_str(&guide("network.md", "toml")[0]).unwrap();
    config.check(&[]).unwrap();
    assert_eq!(config.network.links.len(), 3);
}
