//! An execd that breaks the protocol. The test stands in for it, on a copy of its end of the channel.

use rustix::net::{self, RecvFlags};

use super::*;

struct Impostor(OwnedFd);

impl Impostor {
    fn of(wire: &Wire) -> Option<Self> {
        let pid = wire.describe().pid;
        let channel = borrow_channel(pid)?;
        freeze(pid);
        Some(Self(channel))
    }

    /// Takes the next request of a client, and gives its id.
    fn take(&self) -> String {
        let (mut buffer, mut taken) = (vec![0; MAX_FRAME], None);
        eventually("a request comes", || {
            let packet = net::recv(&self.0, &mut buffer[..], RecvFlags::DONTWAIT).ok();
            taken = packet.map(|(length, _)| Request::decode(&buffer[..length]).unwrap());
            taken.as_ref().is_some_and(|it| !matches!(it.action, Some(Action::Forget(_))))
        });
        taken.unwrap().id
    }

    fn send(&self, frame: &[u8]) -> rustix::io::Result<usize> {
        net::send(&self.0, frame, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
    }
}

fn reply(id: &str, result: Option<Outcome>) -> Vec<u8> {
    Reply { id: id.into(), result, ..Reply::default() }.encode_to_vec()
}

fn was_read(id: &str) -> Vec<u8> {
    reply(id, Some(Read::wrap(ReadResult { data: "said".into(), ..ReadResult::default() })))
}

#[test]
fn a_change_that_gets_a_bad_frame_for_an_answer_lands_once_under_the_next_execd() {
    let host = Served::new();
    let (wire, other) = (host.with_workspace().acknowledge(), host.neighbour("other"));
    host.tree.write("0", "moved");
    let frames = [
        (vec![0xff; 64], "no reply"),
        (Vec::new(), "not asked"),
        (vec![0; MAX_FRAME + 1], "oversize"),
        (was_read("3"), "wrong kind"),
        (reply("4", None), "wrong kind"),
        (was_read("before"), "not asked"),
    ];
    for (n, (frame, why)) in frames.iter().enumerate() {
        let Some(impostor) = Impostor::of(&wire) else { return };
        let (id, change) = (n.to_string(), rename(&n.to_string(), &(n + 1).to_string()));
        wire.send(&id, change.clone());
        assert_eq!(impostor.take(), id);
        impostor.send(frame).unwrap();
        assert!(!wire.answer::<Rename>(&id).unwrap().replayed);
        assert!(wire.call_as(&id, change).unwrap().replayed);
        assert!(wire.describe().last_failure.contains(why), "{:?}", wire.describe());
    }
    assert_eq!(host.tree.read(frames.len().to_string()), "moved");
    wire.remembers();
    other.goes_on();
    assert_eq!(other.describe().restarts, 0);
}

#[test]
fn endless_frames_are_cut_off_and_a_command_in_flight_is_told_why() {
    let host = Served::new();
    let (wire, other) = (host.with_workspace().acknowledge(), host.neighbour("other"));
    let Some(impostor) = Impostor::of(&wire) else { return };
    wire.send("run", append());
    impostor.take();
    let frame = was_read("unasked");
    eventually("the host hangs up", || {
        std::iter::repeat_with(|| impostor.send(&frame)).find_map(|it| it.err()) != Some(Errno::AGAIN)
    });
    let told = wire.answer::<Exec>("run").unwrap_err();
    assert!(told.is(Code::OutcomeUnknown) && told.message.contains("not asked"), "{told:?}");
    assert_eq!(wire.call_as("run", append()), Err(told));
    assert!(!host.tree.has("runs"));
    wire.remembers();
    [wire, other].iter().for_each(Wire::goes_on);
}

#[test]
fn a_descriptor_that_comes_with_a_reply_is_closed() {
    let (_host, wire) = Served::ready();
    let Some(impostor) = Impostor::of(&wire) else { return };
    wire.send("read", read("file"));
    let frame = was_read(&impostor.take());
    let (mut pipe, sent) = std::io::pipe().unwrap();
    send_with_descriptor(&impostor.0, &frame, sent);
    assert_eq!(wire.answer::<Read>("read").unwrap().result.data, "said");
    rustix::io::ioctl_fionbio(&pipe, true).unwrap();
    eventually("nobody holds it", || pipe.read(&mut [0]).is_ok());
}
