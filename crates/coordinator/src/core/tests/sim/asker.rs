//! A trainer with a relay. It asks its own workers for batches, and takes them in order.

use std::collections::BTreeMap;
use std::time::Duration;

use ringfeed_protocol::message::{
    Attach, FromTrainer, Lease, Reply, SpecText, StreamId, ToTrainer,
};

use super::node::Node;
use super::promise::Promise::{Accounted, CarriesOn, SameBytes};
use super::trainer::is_for_memory;
use super::worker::answer_to;

pub struct Asker {
    /// The size of each batch, and how many it has taken.
    sizes: Vec<usize>,
    taken: usize,
    depth: usize,
    hoard: usize,
    connection: Option<Connection>,
}

struct Connection {
    id: StreamId,
    requests: u64,
    /// The batch of each request that is open.
    open: BTreeMap<u64, usize>,
    /// Batches that are not due yet, with their slots unless they were copied or failed.
    early: BTreeMap<usize, Option<Lease>>,
    held: Vec<Lease>,
    seen: u64,
    told: Option<u64>,
}

fn payload(batch: usize, size: usize) -> Vec<u8> {
    [size.to_ne_bytes(), batch.to_ne_bytes()].concat()
}

impl Asker {
    pub fn new(node: &mut Node) -> Asker {
        let chance = &mut node.chance;
        let most = chance.pick(&[100, 6000, 40_000]);
        let sizes = (0..chance.within(5..=40)).map(|_| chance.within(0..=most)).collect();
        let (depth, hoard) = (chance.within(1..=6), chance.pick(&[0, 1, 3, 1000]));
        Asker { sizes, taken: 0, depth, hoard, connection: None }
    }

    pub fn has_finished(&self) -> bool {
        self.taken == self.sizes.len()
    }

    pub fn leave(&mut self, node: &mut Node) {
        self.connection.take().into_iter().for_each(|connection| node.hang_up(connection.id));
    }

    pub fn lose_daemon(&mut self) {
        self.connection = None;
    }

    /// Returns false if it waits, or has finished.
    pub fn step(&mut self, node: &mut Node) -> bool {
        if self.has_finished() {
            return false;
        }
        let Some(own) = &mut self.connection else {
            let spec =
                SpecText::Relay { depth: self.depth, hang_limit: Duration::from_millis(400) };
            let id = node.connect(
                Attach { spec, rank: 0, world_size: 1, job: String::new(), numa_node: None },
                None,
            );
            let (requests, open, early, held, seen, told) = Default::default();
            self.connection = Some(Connection { id, requests, open, early, held, seen, told });
            return true;
        };
        let id = own.id;
        let is_asked =
            |at: &usize| own.early.contains_key(at) || own.open.values().any(|of| of == at);
        let unasked = (self.taken..self.sizes.len()).take(self.depth).find(|at| !is_asked(at));
        if let Some((batch, seats)) = unasked.zip(node.seats.get(&id)) {
            let (seat, payload) = (batch as u32 % seats, payload(batch, self.sizes[batch]));
            own.open.insert(own.requests, batch);
            own.requests += 1;
            node.send(id, FromTrainer::Request { seat, payload });
            return true;
        }
        if let Some(lease) = own.early.remove(&self.taken) {
            self.taken += 1;
            own.held.extend(lease);
            let surplus = own.held.drain(..own.held.len().saturating_sub(self.hoard));
            surplus.for_each(|lease| node.send(id, FromTrainer::Release(lease)));
            return true;
        }
        match node.receive(id).map(|(message, _)| message) {
            None if own.told.replace(own.seen) == Some(own.seen) => return false,
            None => node.send(id, FromTrainer::Waiting { seen: own.seen }),
            Some(ToTrainer::Invited(None)) => {}
            Some(ToTrainer::Evacuate) => {
                own.seen += 1;
                node.count("calls to evacuate");
                let leases = own.early.values_mut().filter_map(Option::take);
                leases.for_each(|lease| node.send(id, FromTrainer::Release(lease)));
            }
            Some(ToTrainer::Answer(number, reply)) => {
                own.seen += 1;
                let batch = own.open.remove(&number);
                let batch = batch.unwrap_or_else(|| Accounted.broken("a request has two answers"));
                match reply {
                    Reply::Lost(_) => node.count("relay requests lost"),
                    Reply::Failed(why) => {
                        let has_cause = is_for_memory(&why, id, node);
                        SameBytes.needs(has_cause, format_args!("{id:?} was told: {why}"));
                        own.early.insert(batch, None);
                    }
                    Reply::Slot { lease, slot, len, .. } => {
                        let due = answer_to(&payload(batch, self.sizes[batch]));
                        let is_due = node.memory.read(id, slot)[..len] == due;
                        SameBytes.needs(is_due, format_args!("answer {number} of {id:?} is wrong"));
                        node.count("relay answers checked");
                        own.early.insert(batch, Some(lease));
                    }
                }
            }
            Some(other) => CarriesOn.broken(format_args!("a relay's trainer got {other:?}")),
        }
        true
    }
}
