//! A reading order that a program has announced.

use std::collections::HashMap;
use std::sync::Arc;

use super::driver::{Driver, Step};
use crate::cache::Room;
use crate::namespace::{File, Ino};
use crate::policy::Schedule;
use crate::policy::order::Order;
use crate::read::Reader;
use crate::transfer::Priority;
use crate::{MIB, Time};

const LONGEST_WINDOW: u64 = 4096 * MIB;
/// With the one that is being read.
const SHARDS_AHEAD: usize = 2;

/// How many bytes to stay ahead of a reader whose order is known.
pub fn window(reader: &Reader) -> u64 {
    LONGEST_WINDOW.min(reader.cache.capacity() / 4)
}

pub struct Announced {
    files: Vec<File>,
    indexes: HashMap<Ino, u32>,
    order: Order,
    began: Time,
    pub last_read: Time,
}

impl Announced {
    pub fn new(listed: Vec<File>, reader: &Reader) -> Self {
        let (began, mut files, mut indexes) = (Time::now(), Vec::new(), HashMap::new());
        let index = |file: File| {
            *indexes.entry(file.ino()).or_insert_with(|| {
                reader.cache.touch(reader.id(&file));
                files.push(file);
                files.len() as u32 - 1
            })
        };
        // Nothing asks for the bytes of an empty file, so its read would never be seen.
        let sequence = listed.into_iter().filter(|file| file.size() > 0).map(index).collect();
        let order = Order::new(sequence, files.iter().map(File::size).collect(), window(reader));
        Self { files, indexes, order, began, last_read: began }
    }

    /// The shards of a model, of which the first is being read. That is only a guess, so it stays closer.
    pub fn of_shards(shards: Vec<File>, reader: &Reader) -> Self {
        let announced = Self::new(shards, reader);
        Self { order: announced.order.with_least_ahead(SHARDS_AHEAD), ..announced }
    }

    pub fn expects(&self, file: &File) -> bool {
        self.indexes.get(&file.ino()).is_some_and(|index| self.order.expects(*index as usize))
    }

    /// Returns whether this order was waiting for the read.
    pub fn read(&mut self, file: &File) -> bool {
        let expected = self.indexes.get(&file.ino()).is_some_and(|index| self.order.read(*index as usize));
        if expected {
            self.last_read = Time::now();
        }
        expected
    }

    pub fn is_finished(&self) -> bool {
        self.order.is_finished()
    }

    pub fn unread_bytes(&self) -> u64 {
        self.order.unread_bytes()
    }

    pub fn step(&mut self, reader: &Arc<Reader>, allowance: u64) -> Step {
        let room = Room(self.began);
        Driver { reader, schedule: &mut self.order, files: &self.files, room, priority: Priority::Planned, allowance }
            .step(|_, _| true)
    }
}
