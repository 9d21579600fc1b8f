//! A VM on someone else's hypervisor: its config is on a NoCloud volume, and its network is slow and says little.

use std::fs;
use std::time::Duration;

use ashlar_formats::node_config::ConfigSource;
use ashlar_qemu_tests::{Bus, Image, Network, Vm, guide, shell, succeed};

use super::site::{ip, isolated};
use super::{Desk, add_card};

/// A task that fails for good unless it has an address, a route and a name server when it starts.
const FETCH: &str = r#"
[roles.fetch.services.fetch]
command = ["/usr/bin/sh", "-c", "ip route get 192.0.2.1 && grep nameserver /etc/resolv.conf"]
restart = "never"
privileged = true
"#;

/// Signs `config` as `user-data` in the VM's folder, and runs `script` there.
fn seed(vm: &Vm, config: &str, script: &str) {
    fs::write(vm.path("node.toml"), config).unwrap();
    succeed(vm.ashlar().args(["node", "sign"]).arg(vm.path("node.toml")).arg("-o").arg(vm.path("user-data")));
    succeed(&mut shell(vm.folder.path(), script));
}

#[test]
fn a_vm_takes_its_config_from_a_cd_waits_for_dhcp_and_asks_its_gateway_the_time() {
    let image = || Image::with("fetch", FETCH);
    isolated(image, |site, mut vm| {
        site.own_port(&mut vm, "port1", 1);
        ip("address add fe80::1/64 dev port1 nodad");
        add_card(&mut vm, 1, "virtio-net-pci", "port1");
        let commands = &guide("node-config.md", "sh")[0];
        seed(&vm, "roles = ['probe', 'fetch']", commands.split_once('\n').unwrap().1);
        vm.add(&["-drive", "if=none,id=seed,media=cdrom,file=seed.iso", "-device", "ich9-ahci,id=sata"]);
        vm.add(&["-device", "ide-cd,bus=sata.0,drive=seed", "-rtc", "base=2000-01-01"]);

        let mut guest = vm.boot();
        guest.expect("ignored meta-data on the CIDATA volume sr0");
        guest.expect("key fingerprint=");
        std::thread::sleep(Duration::from_secs(5));
        let server = site.dnsmasq("dhcp-range=10.0.1.50,10.0.1.50 dhcp-option-force=12,web_01");
        assert!(guest.ready().contains("address=10.0.1.50 roles=probe,fetch"));
        assert_eq!(guest.sh("hostname"), "web-01");

        drop(server);
        let _servers = (
            site.dnsmasq(
                "enable-ra dhcp-range=fd00:1::,ra-only dhcp-option=option6:23,[fe80::1] host-record=far.test,fd00:1::1",
            ),
            site.chronyd(),
        );
        let desk = Desk { vm: &vm, address: "fd00:1::ff:fe00:1", fingerprint: guest.fingerprint() };
        let status = desk.until("an answer by IPv6", |_| true);
        assert_eq!(status.config.source, ConfigSource::Nocloud);
        let only_ipv6 =
            "roles = ['probe']\nnetwork.links.lan = { match.driver = 'virtio_net', dhcp4 = false }";
        succeed(&mut desk.apply(only_ipv6));
        assert_eq!(guest.sh("cat /etc/resolv.conf"), "nameserver fe80::1%lan");
        guest.sh("ping -c1 -W20 far.test | grep 'from fd00:1::1'");
        let clock = desk.until("the gateway's time", |status| status.clock.synchronised).clock;
        assert!(clock.server.unwrap().starts_with("fe80::"));
        assert_ne!(guest.sh("date +%Y"), "2000");
    });
}

#[test]
fn long_a_fat_volume_gives_a_config_and_cloud_config_is_named_and_ignored() {
    let mut vm = Vm::new(&Image::standard());
    vm.skip_firmware();
    vm.add_blank("seed", 2 << 20, Bus::Virtio);
    vm.add_blank("other", 0, Bus::Cd);
    seed(
        &vm,
        "hostname = 'seeded'\nroles = ['probe']",
        "PATH=$PATH:/usr/sbin; touch network-config; mkfs.fat -n cidata seed.raw
         mcopy -i seed.raw user-data network-config ::
         echo '#cloud-config' > user-data; xorriso -as mkisofs -R -V cidata -o other.raw user-data",
    );
    let mut guest = vm.boot_ready();
    assert_eq!(guest.sh("hostname"), "seeded");
    assert!(guest.console().contains("ignored network-config on the CIDATA volume vdb"));
    let warnings = guest.status().config.warnings.concat();
    assert!(warnings.contains("user-data on the CIDATA volume: it is not signed"), "{warnings}");
    guest.power_off();

    // The hypervisor may take the volume away after the first boot. With no card, services wait for no address.
    vm.drives.truncate(1);
    vm.machine.network = Network::None;
    let mut guest = vm.boot_ready();
    assert_eq!(guest.sh("hostname"), "seeded");
    assert!(!guest.console().contains("no address after"));
}

/// Where Proxmox puts it on its default machine: the secondary master of an i440FX's IDE controller.
#[test]
fn long_an_ide_cd_gives_a_config_before_any_role_starts() {
    let mut vm = Vm::new(&Image::standard());
    vm.skip_firmware();
    seed(
        &vm,
        "hostname = 'seeded'\nroles = ['probe']",
        "xorriso -as mkisofs -R -V cidata -o seed.iso user-data",
    );
    vm.add(&["-machine", "pc", "-drive", "if=none,id=seed,media=cdrom,file=seed.iso"]);
    vm.add(&["-device", "ide-cd,bus=ide.1,drive=seed"]);
    let mut guest = vm.boot_ready();
    assert_eq!(
        guest.sh("hostname; cat /sys/block/sr0/device/../../scsi_host/*/proc_name"),
        "seeded\nata_piix"
    );
    assert_eq!(guest.status().config.source, ConfigSource::Nocloud);
}
