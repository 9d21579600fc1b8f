//! Updates that break a real card, while a BMC's USB link keeps its lease and its default route.

use std::path::{Path, PathBuf};

use ashlar_qemu_tests::{Boot, Guest, Image, succeed};

use super::site::isolated;
use super::{Desk, add_card, card, has_address, set_carrier};

const USB: &str = "'xhci-pci', 'cdc_ether', 'rndis_host'";

fn image(version: u8, manifest: &str) -> Image {
    Image::with(&format!("bmc-{version}"), &format!("version = '{version}'\n{manifest}"))
}

fn with_drivers(version: u8, manifest: &str) -> Image {
    image(version, &format!("kernel.modules = ['e1000', {USB}]\n{manifest}"))
}

/// One without the first card's driver, and one that gives that card no gateway.
fn broken_updates() -> [PathBuf; 2] {
    let fixed = "node.network.links.lan = { match.driver = 'e1000', addresses = ['10.0.1.50/24'] }";
    [image(2, &format!("kernel.modules = [{USB}]")), with_drivers(3, fixed)].map(|image| {
        image.build("update");
        image.out("test.update")
    })
}

#[track_caller]
fn assert_is_rolled_back(guest: &mut Guest, desk: &Desk, update: &Path, why: &str) {
    // A staged version waits for no client, so only the node's own checks can turn it down.
    succeed(desk.node(&["update", "--stage", "--health-timeout", "30s"]).arg(update));
    succeed(&mut desk.node(&["reboot"]));
    guest.expect("Secure Boot on");
    guest.expect("10.0.2.2/30, via 10.0.2.1");
    let verdict =
        guest.expect_line("a verdict", |line| line.contains("has failed") || line.contains("is kept"));
    assert!(verdict.contains(why), "{verdict}");

    assert!(guest.ready().contains("version=1 "));
    let status = desk.until("the outcome", |status| status.update.last.is_some());
    assert!(status.update.last.unwrap().failure.unwrap().contains(why));
}

#[test]
fn long_an_update_that_breaks_a_real_card_is_rolled_back_though_the_bmcs_link_works() {
    // Packages cannot be fetched in the namespace.
    let built = || {
        broken_updates();
        with_drivers(1, "")
    };
    isolated(built, |site, mut vm| {
        vm.machine.boot = Boot::Firmware;
        for (port, subnet) in [("port1", 1), ("bmc", 2), ("port3", 3)] {
            site.own_port(&mut vm, port, subnet);
        }
        add_card(&mut vm, 1, "e1000", "port1");
        add_card(&mut vm, 3, "virtio-net-pci", "port3");
        vm.add(&["-device", "qemu-xhci,addr=0xa", "-device", "usb-net,netdev=bmc,mac=02:00:00:bb:bb:bb"]);
        let _server = site.dnsmasq(
            "dhcp-range=10.0.1.50,10.0.1.50 dhcp-range=10.0.3.50,10.0.3.50
             dhcp-range=set:bmc,10.0.2.2,10.0.2.2 dhcp-option=tag:bmc,1,255.255.255.252",
        );
        let mut guest = vm.boot();
        set_carrier(&guest, 3, false);
        guest.ready();
        let desk = Desk { vm: &vm, address: "10.0.1.50", fingerprint: guest.fingerprint() };
        let [no_driver, no_gateway] = broken_updates();
        assert_is_rolled_back(&mut guest, &desk, &no_driver, "the node has no address");
        assert_is_rolled_back(&mut guest, &desk, &no_gateway, "the node has no default route");

        // Nor does a second real card stand in for the first.
        set_carrier(&guest, 3, true);
        let status = desk.until("the second card's lease", |status| has_address(status, "10.0.3.50"));
        let why = format!("the link {} does not work", card(&status, 1).unwrap().name);
        assert_is_rolled_back(&mut guest, &desk, &no_driver, &why);
    });
}
