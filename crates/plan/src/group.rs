//! Bounded groups: the unit in which samples go to a worker.

/// Some of one stream's samples, never more than its limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    samples: Vec<u64>,
    limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the group is full at {0} samples")]
pub struct GroupFull(pub usize);

impl Group {
    /// The limit unless the daemon's config sets another.
    pub const DEFAULT_LIMIT: usize = 512;

    /// As many of the first of `samples` as `limit` allows.
    pub fn take(samples: impl IntoIterator<Item = u64>, limit: usize) -> Group {
        Group { samples: samples.into_iter().take(limit).collect(), limit }
    }

    pub fn push(&mut self, sample: u64) -> Result<(), GroupFull> {
        if self.samples.len() >= self.limit {
            return Err(GroupFull(self.limit));
        }
        self.samples.push(sample);
        Ok(())
    }

    pub fn samples(&self) -> &[u64] {
        &self.samples
    }

    pub fn into_samples(self) -> Vec<u64> {
        self.samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_are_cut_at_the_limit() {
        let items: Vec<u64> = (0..1025).collect();
        let (mut rest, mut sizes) = (&items[..], Vec::new());
        while !rest.is_empty() {
            let group = Group::take(rest.iter().copied(), Group::DEFAULT_LIMIT);
            rest = rest.strip_prefix(group.samples()).unwrap();
            sizes.push(group.samples().len());
        }
        assert_eq!(sizes, [512, 512, 1]);
    }

    #[test]
    fn the_count_follows_appends_up_to_the_limit() {
        let mut group = Group::take([7], 2);
        assert_eq!(group.push(8), Ok(()));
        assert_eq!(group.push(9), Err(GroupFull(2)));
        assert_eq!(group.samples(), [7, 8]);
    }
}
