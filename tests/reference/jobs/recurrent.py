from jobs.nets import build, seed_weights


def outputs(prototxt, feeds):
    """The outputs of one net for each dict of inputs in turn."""
    net = build(prototxt, "TEST")
    seed_weights(net)
    answers = []
    for feed in feeds:
        for name, array in feed.items():
            net.blobs[name].reshape(*array.shape)
            net.blobs[name].data[...] = array
        answers.append({name: top.copy() for name, top in net.forward().items()})
    return answers
