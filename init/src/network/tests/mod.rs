//! The real network code against the host's kernel and dnsmasq. `ip` judges the result.

mod bench;

use serde_json::json;

use self::bench::{isolated, run};

fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

#[test]
fn every_wired_link_gets_a_lease_with_routes_and_names() {
    isolated(async |bench| {
        bench.plug(1, "igb");
        let _server = bench.dnsmasq(
            "dhcp-range=10.0.1.50,10.0.1.50 dhcp-range=10.0.2.50,10.0.2.50 dhcp-host=02:00:00:00:00:01,rack7
             dhcp-option=6,10.0.1.2 dhcp-option=42,10.0.1.3 dhcp-option=26,1400
             dhcp-option=119,eng.corp.test,ops.corp.test",
        );
        bench.until_addresses(&["10.0.1.50"]).await;
        bench.plug(2, "igb");
        bench.until_addresses(&["10.0.1.50", "10.0.2.50"]).await;

        let status = bench.status();
        assert_eq!(
            json!([status.hostname, status.dns, status.search, status.time_servers, status.problems]),
            json!(["rack7", ["10.0.1.2"], ["eng.corp.test", "ops.corp.test"], ["10.0.1.3"], []])
        );
        assert_has(&run("ip link show lo"), "LOOPBACK,UP");
        assert_has(&run("ip link show eth1"), "mtu 1400");
        assert_has(&run("ip route get 192.0.2.1"), "via 10.0.1.1 dev eth1 src 10.0.1.50");

        bench.at_site("ip link set port1 down");
        bench.until_addresses(&["10.0.2.50"]).await;
        assert_has(&run("ip route get 192.0.2.1"), "via 10.0.2.1 dev eth2");
        bench.at_site("ip link set port1 up");
        bench.until_addresses(&["10.0.1.50", "10.0.2.50"]).await;
        assert_has(&run("ip route get 192.0.2.1"), "via 10.0.1.1 dev eth1");

        run("ip link delete eth1");
        bench.until("one link", |status| status.links.len() == 1).await;
    });
}
