//! Which links should exist, be up, be bonded, and with what MTU.

use ashlar_formats::network::{Bond, Mac};

use super::{Assignment, Memories, Plan, Use, fits};
use crate::network::change::{Change, LinkChange, Tuning};
use crate::network::kernel::{Kind, Link};
use crate::network::offer::Source;

const ETHERNET_MTU: u32 = 1500;

impl Plan<'_> {
    /// Bonds and VLANs of ours that are no longer wanted as they are. They go first, to free their names.
    pub(super) fn removals(&self) -> Vec<Change> {
        let unwanted = |link: &&Link| match link.kind {
            Kind::Bond(_) | Kind::Vlan { .. } => self.assignments.iter().all(|kept| kept.link != *link),
            Kind::SpareBond => {
                self.config.links.get(&link.name).is_some_and(|entry| entry.selector.is_none())
            }
            Kind::Loopback | Kind::Wired(_) => false,
        };
        self.observed
            .links
            .iter()
            .filter(unwanted)
            .map(|link| Change::Link(link.index, LinkChange::Remove))
            .collect()
    }

    pub(super) fn link_changes(&self, memories: &Memories) -> Vec<Change> {
        let loopback = self.observed.links.iter().filter(|link| link.kind == Kind::Loopback && !link.up);
        let mut changes: Vec<_> = loopback.map(|link| Change::Link(link.index, LinkChange::Up)).collect();
        for assignment in &self.assignments {
            let steps = self.steps(assignment, memories);
            changes.extend(steps.into_iter().map(|step| Change::Link(assignment.link.index, step)));
        }
        for (name, entry) in &self.config.links {
            if entry.disabled || self.holder(name).is_some() {
                continue;
            }
            if let Some(bond) = &entry.bond
                && let Some(mac) = self.first_member(name, bond)
            {
                changes.push(Change::MakeBond { name: name.clone(), mode: bond.mode, mac });
            }
            if let Some(vlan) = &entry.vlan
                && let Some(parent) = self.holder(&vlan.parent)
            {
                changes.push(Change::MakeVlan { name: name.clone(), parent: parent.link.index, id: vlan.id });
            }
        }
        changes
    }

    fn steps(&self, assignment: &Assignment, memories: &Memories) -> Vec<LinkChange> {
        let link = assignment.link;
        let memory = memories.get(&link.index);
        let bond =
            assignment.entry.filter(|_| assignment.purpose == Use::Member).and_then(|name| self.holder(name));
        let bond = bond.map(|bond| bond.link.index);
        if link.card().is_some() && link.master.is_some() && link.master != bond {
            // Leaving changes the card's address, MTU and state, so the rest waits for a new look at it.
            return vec![LinkChange::Leave];
        }

        let tuning = assignment.settings().map_or_else(Tuning::default, |settings| Tuning {
            hears_routers: settings.hears_routers(),
            slaac: settings.uses_slaac(),
            metric: assignment.metric,
        });
        let mut steps = Vec::new();
        if memory.and_then(|memory| memory.tuning) != Some(tuning) {
            steps.push(LinkChange::Tune(tuning));
        }
        match assignment.purpose {
            Use::Off => steps.extend(link.up.then_some(LinkChange::Down)),
            Use::Member if link.master.is_some() => steps.extend((!link.up).then_some(LinkChange::Up)),
            // The kernel bonds only a link that is down, and then brings it up itself.
            Use::Member => {
                steps.extend(bond.filter(|_| link.up).map(|_| LinkChange::Down));
                steps.extend(bond.map(LinkChange::Join));
            }
            Use::Addressed(_) => {
                let mtu = self.mtu(assignment, memory.map_or(link.mtu, |memory| memory.first_mtu));
                steps.extend((mtu != link.mtu).then_some(LinkChange::Mtu(mtu)));
                steps.extend(self.new_mac(assignment).map(LinkChange::Mac));
                steps.extend((!link.up).then_some(LinkChange::Up));
            }
        }
        steps
    }

    fn mtu(&self, assignment: &Assignment, first: u32) -> u32 {
        let settings = assignment.settings();
        if let Some(mtu) = settings.and_then(|settings| settings.mtu) {
            return mtu;
        }
        let offered = self.offer(assignment, Source::Dhcp4).and_then(|offer| offer.mtu);
        if let Some(vlan) = settings.and_then(|settings| settings.vlan.as_ref()) {
            // A parent that was raised for the sake of one VLAN does not raise the others.
            let parent = self.holder(&vlan.parent);
            let inherited = parent.and_then(|parent| parent.settings()?.mtu).unwrap_or(ETHERNET_MTU);
            return offered.unwrap_or(inherited).min(parent.map_or(u32::MAX, |parent| parent.link.mtu));
        }
        let own = offered.map_or(first, |mtu| mtu.min(assignment.link.max_mtu));
        let vlans = assignment.entry.into_iter().flat_map(|name| self.vlans_on(name));
        vlans.filter_map(|vlan| vlan.mtu).fold(own, u32::max)
    }

    /// Of the members that are here, the address of the one that the config lists first.
    fn first_member(&self, name: &str, bond: &Bond) -> Option<Mac> {
        let cards = || self.members(name).filter_map(|member| member.link.card());
        bond.members
            .iter()
            .find_map(|selector| cards().find(|card| fits(selector, card)))
            .map(|card| card.mac)
    }

    /// A bond has its first member's address, whichever member appeared first, so that it gets the same
    /// lease at every boot. It keeps the address, and so the lease, of a card that is pulled out.
    fn new_mac(&self, assignment: &Assignment) -> Option<Mac> {
        let first = self.first_member(assignment.entry?, assignment.settings()?.bond.as_ref()?)?;
        let now = assignment.link.mac;
        let is_a_cards = self.observed.links.iter().filter_map(Link::card).any(|card| card.mac == now);
        (now != first && is_a_cards).then_some(first)
    }
}
