//! Packets that are no good request, sent to the real `execd` and to a real host.

use super::*;

impl Wire {
    fn reply_to(&self, packet: &[u8]) -> Reply {
        self.send_packet(packet, SendFlags::empty()).unwrap();
        self.recv().unwrap()
    }

    fn encode(&self, request: Request) -> Vec<u8> {
        Request { workspace: self.workspace.clone(), ..request }.encode_to_vec()
    }

    fn submit(&self, request: Request) -> Reply {
        self.reply_to(&self.encode(request))
    }

    /// Requires a refusal that names this id and action, after which the peer still serves.
    #[track_caller]
    fn refuses(&self, packet: &[u8], code: Code, id: &str, action: &str) {
        let reply = self.reply_to(packet);
        let error = reply.error().unwrap_or_else(|| panic!("{reply:?}"));
        assert_eq!((&*error.code, &*reply.id, &*error.action), (code.as_str(), id, action), "{error:?}");
        assert!(error.effect() == Effect::None && !error.next.is_empty(), "{error:?}");
        assert_eq!(self.submit(request("alive", Hello {})).error(), None);
    }
}

fn on_each_peer(test: impl Fn(&Wire, &Sandbox)) {
    each_user(|sandbox| {
        println!("execd:");
        let Lone { client, mut process } = Lone::blocking(sandbox.execd("").words("--workspace ."));
        test(&client, sandbox);
        drop(client);
        assert!(process.0.wait().unwrap().success());
    });
    each_user(|sandbox| {
        println!("the host:");
        sandbox.ctl("workspace create it .").ok();

        // The test may be root, which reaches another user's host as that user.
        test(&Wire::connect(&sandbox.own_socket(), None, &[]).to("it"), sandbox);
    });
}

/// A field that no version of the schema has, with `length` bytes in it.
fn unknown_field(length: usize) -> Vec<u8> {
    let mut field = Vec::new();
    prost::encoding::bytes::encode(9999, &vec![0u8; length], &mut field);
    field
}

#[test]
fn a_packet_that_is_no_request_is_refused_by_name_and_the_peer_goes_on() {
    on_each_peer(|wire, sandbox| {
        wire.refuses(b"", Code::InvalidRequest, "", "");
        wire.refuses(&[0xff; 40], Code::InvalidRequest, "", "");
        wire.refuses(b"\x0a\x02\xff\xfe", Code::InvalidRequest, "", "");
        let whole = wire.encode(request("cut", write("file", "content")));
        wire.refuses(&whole[..whole.len() - 1], Code::InvalidRequest, "cut", "write");
        // The start of an unknown group, over and over.
        wire.refuses(&[&whole[..], &[0x7b; 100_000]].concat(), Code::InvalidRequest, "cut", "write");

        let bare = wire.encode(Request { id: "new".into(), ..Request::default() });
        wire.refuses(&bare, Code::Unsupported, "new", "");
        wire.refuses(&[bare, unknown_field(3)].concat(), Code::Unsupported, "new", "");
        assert!(!sandbox.tree.has("file"));
    });
}

#[test]
fn frames_and_ids_are_taken_up_to_their_limits() {
    on_each_peer(|wire, sandbox| {
        let padded = |size: usize| {
            let packet = wire.encode(request("big", write("file", "content")));
            let padding = size - packet.len() - (unknown_field(100_000).len() - 100_000);
            [packet, unknown_field(padding)].concat()
        };
        wire.refuses(&padded(MAX_FRAME + 1), Code::TooLarge, "big", "write");
        let long = wire.encode(request("long", read(&"x".repeat(MAX_FRAME + 9000))));
        wire.refuses(&long, Code::TooLarge, "long", "read");
        assert!(!sandbox.tree.has("file"));
        assert_eq!(wire.reply_to(&padded(MAX_FRAME)).error(), None);
        assert_eq!(sandbox.tree.read("file"), "content");

        for length in [0, MAX_ID + 1] {
            let packet = wire.encode(request(&"i".repeat(length), read("file")));
            wire.refuses(&packet, Code::InvalidRequest, "", "read");
        }
        let reply = wire.submit(request(&"i".repeat(MAX_ID), read("file")));
        assert_eq!((reply.id.len(), reply.error()), (MAX_ID, None));
    });
}

#[test]
fn every_damaged_request_gets_one_reply() {
    on_each_peer(|wire, _| {
        let mut random = rand::rngs::StdRng::seed_from_u64(2);
        let whole = request("id", read("some/path")).encode_to_vec();
        for _ in 0..300 {
            let mut packet = whole.clone();
            // The action's own tag is spared, so that this stays a read.
            packet[random.random_range(6..whole.len())] = random.random();
            packet.truncate(random.random_range(4..whole.len() + 8));
            let reply = wire.reply_to(&packet);
            assert!(reply.id == "id" && !reply.error().unwrap().is(Code::Internal), "{packet:?}: {reply:?}");
        }
        assert_eq!(wire.submit(request("last", Hello {})).id, "last");
    });
}

#[test]
fn descriptors_that_are_sent_along_are_closed() {
    on_each_peer(|wire, _| {
        for packet in [wire.encode(request("fd", Hello {})), vec![0xff], vec![]] {
            let (mut kept, sent) = std::os::unix::net::UnixStream::pair().unwrap();
            send_with_descriptor(&wire.socket, &packet, sent);
            wire.recv().unwrap();
            kept.set_read_timeout(Some(PATIENCE)).unwrap();
            assert_eq!(kept.read(&mut [0]).unwrap(), 0);
        }
    });
}

#[test]
fn a_request_runs_only_where_all_that_it_needs_is_offered() {
    on_each_peer(|wire, sandbox| {
        let hello = Hello::unwrap(wire.submit(request("hello", Hello {})).result.unwrap()).unwrap();
        assert_eq!(hello.limits["frame_bytes"], MAX_FRAME as u64);
        assert_eq!(hello.root, sandbox.tree.root.to_str().unwrap());
        assert_eq!(hello.protections.contains(&"namespaces".into()), !wire.workspace.is_empty());
        assert!(hello.protections.contains(&"landlock".into()));

        let needing = |needs| wire.encode(Request { needs, ..request("id", write("file", "")) });
        wire.refuses(&needing(vec!["write".into(), "time_travel".into()]), Code::Unsupported, "id", "write");
        assert!(!sandbox.tree.has("file"));
        assert_eq!(wire.reply_to(&needing(hello.features)).error(), None);
        assert!(sandbox.tree.has("file"));
    });
}

#[test]
fn each_peer_refuses_what_only_the_other_takes() {
    on_each_peer(|wire, _| {
        let packet = |action: Action| wire.encode(request("id", action));
        if wire.workspace.is_empty() {
            wire.refuses(&packet(Shutdown::default().into()), Code::Unsupported, "id", "shutdown");
        } else {
            wire.refuses(&packet(Forget::default().into()), Code::Denied, "id", "forget");
            wire.refuses(&packet(Recall::default().into()), Code::Denied, "id", "recall");
        }
    });
}

#[test]
fn a_request_for_a_branch_that_is_not_there_changes_nothing() {
    on_each_peer(|wire, sandbox| {
        let reply = wire.submit(Request { branch: "none".into(), ..request("id", write("file", "")) });
        assert!(reply.error().is_some() && !sandbox.tree.has("file"), "{reply:?}");
    });
}
