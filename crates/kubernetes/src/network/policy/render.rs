//! [`Rules`] as sets and chains for nft. No text of a user's is in them.
//!
//! They judge only what the node forwards, so a pod and its own node, whose kubelet and DNS it needs, always talk.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::{Addresses, Allow, Direction, EVERY_ADDRESS, Rules};
use crate::network::{LINK, Plan};

fn set(number: usize, addresses: &Addresses) -> String {
    let range = |&(first, last): &(u32, u32)| format!("{}-{}", Ipv4Addr::from(first), Ipv4Addr::from(last));
    let elements: Vec<_> = addresses.iter().map(range).collect();
    format!(
        "set peers_{number} {{\ntype ipv4_addr\nflags interval\nelements = {{ {} }}\n}}\n",
        elements.join(", ")
    )
}

impl Rules {
    pub fn render(&self, Plan { subnet, pod_range, .. }: &Plan) -> String {
        let (mut sets, mut chains) = (BTreeMap::<&Addresses, usize>::new(), String::new());
        for (direction, name, own_end, other_end) in [
            (Direction::Ingress, "ingress", "daddr", "saddr"),
            (Direction::Egress, "egress", "saddr", "daddr"),
        ] {
            let mut verdicts = Vec::new();
            for ((_, pod), allows) in self.0.iter().filter(|((of, _), _)| *of == direction) {
                let Some(allows) = allows else {
                    verdicts.push(format!("{pod} : return"));
                    continue;
                };
                verdicts.push(format!("{pod} : goto {name}_{pod}"));
                // Through a Service, a pod may reach itself.
                chains += &format!("chain {name}_{pod} {{\nip {other_end} {pod} return\n");
                for Allow { peers, ports } in allows {
                    if peers[..] != [EVERY_ADDRESS] {
                        let next = sets.len();
                        chains += &format!("ip {other_end} @peers_{} ", sets.entry(peers).or_insert(next));
                    }
                    chains += &match ports {
                        Some((protocol, first, last)) if first == last => {
                            format!("{protocol} dport {first} return\n")
                        }
                        Some((protocol, first, last)) => format!("{protocol} dport {first}-{last} return\n"),
                        None => "return\n".into(),
                    };
                }
                chains += "drop\n}\n";
            }
            let known = if verdicts.is_empty() {
                String::new()
            } else {
                format!("ip {own_end} vmap {{ {} }}\n", verdicts.join(", "))
            };
            chains += &format!("chain {name} {{\n{known}drop\n}}\n");
        }
        let sets: String = sets.iter().map(|(addresses, number)| set(*number, addresses)).collect();
        // A policy goes by addresses, so neither a pod nor a neighbour may borrow another's.
        format!(
            r#"{sets}{chains}chain forward {{
type filter hook forward priority filter
iifname "veth*" fib saddr . iif oif missing drop
iifname != "veth*" iifname != "{LINK}" ip saddr {pod_range} drop
ct state established,related accept
ip saddr {subnet} jump egress
ip daddr {subnet} jump ingress
}}
"#
        )
    }
}
