//! Which epoch a loader is in, which comes next, and where a saved state would go on.

use ringfeed_plan::Mark;

/// An epoch, and a place in it.
pub type Point = (u64, Mark);

pub fn start_of(epoch: u64) -> Point {
    (epoch, Mark::default())
}

#[derive(Debug, Default)]
pub struct Course {
    /// Where the next loop starts.
    pub next: Point,
    /// The epoch of the loop under way, while it has items left.
    pub current: Option<u64>,
    /// The same, until its iterator has said that it is over.
    looping: Option<u64>,
    /// Goes up whenever a loop starts or is cut short.
    pub loops: u64,
    /// After the latest batch. An error does not move it, so a job that ends on one loses nothing.
    saved: Point,
    /// The same before that batch.
    earlier: Point,
    /// Where the latest state was loaded, unless its epoch has been started afresh since.
    resumed: Point,
}

impl Course {
    pub fn epoch(&self) -> u64 {
        self.looping.unwrap_or(self.next.0)
    }

    /// With `is_behind`, a loop's latest batch does not count until the loop has ended.
    pub fn saved(&self, is_behind: bool) -> Point {
        if is_behind && self.looping.is_some() { self.earlier } else { self.saved }
    }

    /// Takes note of a batch.
    pub fn reach(&mut self, point: Point) {
        self.earlier = std::mem::replace(&mut self.saved, point);
    }

    /// Where `epoch` was or will be started.
    pub fn mark_in(&self, epoch: u64) -> Mark {
        if self.resumed.0 == epoch { self.resumed.1 } else { Mark::default() }
    }

    /// Ends the loop under way, and has the next one start at `point`.
    pub fn go_to(&mut self, point: Point) {
        self.loops += u64::from(self.current.is_some());
        (self.current, self.looping) = (None, None);
        (self.next, self.saved, self.resumed) = (point, point, point);
    }

    /// Returns where it starts. A loop that can only fail moves nothing.
    pub fn start_loop(&mut self, can_go: bool) -> Option<Point> {
        let point = self.next;
        self.loops += 1;
        self.current = Some(point.0);
        can_go.then(|| {
            (self.looping, self.next) = (self.current, start_of(point.0.wrapping_add(1)));
            (self.saved, self.earlier) = (point, point);
            point
        })
    }

    /// `is_whole` unless the loop was ended by the loss of the daemon.
    pub fn end_loop(&mut self, is_whole: bool) {
        if self.looping.take().is_some() && is_whole {
            self.saved = self.next;
        }
    }
}
