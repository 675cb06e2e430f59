"""A window with a white text box and a green Save button at a given place. It logs what the mouse does."""

import sys
import tkinter
from pathlib import Path


def log(line):
    with Path("events.txt").open("a") as file:
        print(line, file=file)


def save(event):
    Path("draft").write_text(box.get("1.0", "end-1c"), encoding="utf-8")
    Path("draft").replace("note.txt")


root = tkinter.Tk()
root.geometry("800x600+0+0")
box = tkinter.Text(root, background="white")
box.place(x=100, y=50, width=600, height=200)
box.bind("<Button-1>", lambda event: box.focus_force())
box.bind("<Control-s>", save)
button = tkinter.Frame(root, background="#00ff00")
button.place(x=int(sys.argv[1]), y=int(sys.argv[2]), width=16, height=16)
button.bind("<Button-1>", save)
for name in ("Button-1", "Double-Button-1", "Button-3", "Button-4", "Button-5"):
    root.bind(f"<{name}>", lambda event, name=name: log(f"{name} {event.x_root} {event.y_root}"))
root.wait_visibility()
root.update()
root.winfo_pointerxy()  # a round trip, after which the X server has drawn everything
Path("notes").touch()
root.mainloop()
